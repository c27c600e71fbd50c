"""Frame labels from CTM files: utterance, channel, start, duration, label."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np

from w2v.data.utterance import Utterance
from w2v.utils.lines import content_lines

Span = tuple[float, float, str]  # start, end, label
_FIELD = re.compile(r"\S+", re.ASCII)  # a no-break space, say, is part of an id


def ctm_id(name: str) -> str:
    """Spaces separate a CTM file's fields, so an id cannot have any."""
    return re.sub(r"\s", "_", name, flags=re.ASCII)


def ctm_names(utterance: Utterance) -> tuple[str, str]:
    """A CTM file may give an utterance's id, or its last part, which is a folder's file name."""
    name = ctm_id(utterance.id)
    return name, name.rpartition("/")[2]


def read_ctm(files: list[str]) -> Iterator[tuple[str, Span]]:
    for file in files:
        for line in content_lines(Path(file).expanduser()):
            if line.text.startswith(";;"):  # CTM's own comments
                continue
            fields = _FIELD.findall(line.text)
            if len(fields) < 5:
                raise line.error(
                    "expected an utterance, a channel, a start, a duration and a label"
                )
            start = line.seconds(fields[2], "the start", decimal_comma=True)
            duration = line.seconds(fields[3], "the duration", decimal_comma=True)
            yield fields[0], (start, start + duration, fields[4])


class Alignments:
    def __init__(self, files: list[str], only: Container[str] | None = None) -> None:
        """With `only`, other utterances' lines take no memory."""
        self._spans: dict[str, list[Span]] = defaultdict(list)
        for name, span in read_ctm(files):
            if only is None or name in only:
                self._spans[name].append(span)

    def of(self, utterance: Utterance) -> list[Span]:
        """In seconds of its sound. A CTM file's times also count any gaps in the recording."""
        whole_id, last_part = ctm_names(utterance)
        spans = self._spans.get(whole_id) or self._spans.get(last_part, [])
        if not utterance.gaps:
            return spans

        def in_sound(time: float) -> float:
            return utterance.in_sound(utterance.offset + time) - utterance.sound_offset

        return [(in_sound(start), in_sound(end), label) for start, end, label in spans]

    def labels_at(self, utterance: Utterance, times: np.ndarray) -> list[str | None]:
        """None where no span covers the time."""
        spans = sorted(self.of(utterance))
        positions = np.searchsorted([start for start, _, _ in spans], times, side="right") - 1
        return [
            spans[i][2] if i >= 0 and time < spans[i][1] + 1e-6 else None
            for i, time in zip(positions, times, strict=True)
        ]
