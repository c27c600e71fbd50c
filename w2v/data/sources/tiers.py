"""Tiers of timed text, as ELAN and Praat both have them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

# The tiers that w2v writes for each voice. With several, a name is such as "Jo - words".
UTTERANCES = "utterances"
BENEATH = ("words", "confidence", "utterance confidence", "flags", "not heard")


class Annotation(NamedTuple):
    start: float  # seconds; NaN if the file gives it no time
    end: float
    text: str
    fill: Callable[[str], None] | None = None  # gives it other text, in the document that was read


@dataclass
class Tier:
    name: str
    annotations: list[Annotation] = field(default_factory=list)
    speaker: str | None = None
    has_points: bool = False  # its annotations have no length
    has_vocabulary: bool = False  # its labels come from a fixed list
    parent: str | None = None  # for writing: the tier within whose annotations its own lie
    is_symbolic: bool = False  # for writing: each annotation has the very times of its parent


class Medium(NamedTuple):
    """A recording that a document links to."""

    paths: list[str]  # where it may be, the likeliest first
    origin: float = 0.0  # its time at the document's 0, in seconds
    is_audio: bool = True


class Document(Protocol):
    tiers: list[Tier]
    media: list[Medium]

    def copy(self, found: Mapping[int, str], folder: Path) -> str:
        """As it is now, for a file in `folder`. `found` has the paths of `media`, by position."""
