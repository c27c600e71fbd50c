"""ELAN and Praat files as a corpus: each annotation on the chosen tiers is a row."""

import fnmatch
import itertools
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from w2v.data.audio.recording import AUDIO_SUFFIXES, FALLBACK_SUFFIXES
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.elan import Eaf
from w2v.data.sources.paths import roots_of
from w2v.data.sources.praat import TextGrid
from w2v.data.sources.records import Listed, utterance_of
from w2v.data.sources.tiers import BENEATH, UTTERANCES, Annotation, Document, Medium, Tier
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.utils.lines import id_from_path, read_lines, start_suffix
from w2v.utils.log import list_files
from w2v.utils.places import Place, absolute, as_place, join
from w2v.utils.process import heartbeat
from w2v.utils.settings import as_paths

logger = logging.getLogger(__name__)

READERS: dict[str, Callable[[Place, str], Document]] = {".eaf": Eaf, ".textgrid": TextGrid}
_SUFFIXES = [".wav", *sorted(AUDIO_SUFFIXES - FALLBACK_SUFFIXES), *sorted(FALLBACK_SUFFIXES)]
_TIERS_SHOWN = 30  # so that a message stays readable


@dataclass(frozen=True)
class AnnotationFile:
    path: Place
    id: str  # its rows' ids start with this
    audio_by_stem: Mapping[str, list[str]] = field(default_factory=dict)  # in the whole folder


class Annotated:
    """An annotation file that has been read, with its chosen tiers and its recording."""

    def __init__(self, file: AnnotationFile, config: SourceConfig) -> None:
        heartbeat()
        self.file = file
        lines = read_lines(file.path, keep_blank=True, encoding=config.encoding)
        text = "".join(f"{line.text}\n" for line in lines)
        self.document = READERS[file.path.suffix.lower()](file.path, text)
        self.tiers = self._named(config.tier) if config.tier is not None else self._only_choice()
        self._find_media(config)

    def rows(self) -> Iterator[tuple[Utterance, Annotation]]:
        taken = Counter[str]()  # two speakers may start together
        for tier in self.tiers:
            speaker = _speaker_of(tier, is_alone=len(self.tiers) == 1)
            for annotation in tier.annotations:
                row = Utterance(self.file.id, self.recording, annotation.text or None)
                start = round(annotation.start + self._origin, 6)
                duration = round(annotation.end - annotation.start, 6)
                if start >= 0 and duration > 0:
                    name = row.id + start_suffix(start)
                    row = row._replace(id=name, offset=start, duration=duration, speaker=speaker)
                else:
                    where = f"{annotation.text[:40]!r} on {tier.name!r} in {self.file.path.name}"
                    row = row._replace(problem=f"no times: {where} has no span in the recording")
                taken[row.id] += 1
                suffix = f"~{taken[row.id]}" if taken[row.id] > 1 else ""
                yield row._replace(id=row.id + suffix), annotation

    def filled(self, texts: Mapping[str, str], folder: Path) -> tuple[str, int]:
        """A copy for `folder`, and how many empty annotations took one of `texts`.

        Those are by `Utterance.source`, so an annotation that has moved meanwhile stays empty.
        """
        count = 0
        for row, annotation in self.rows():
            if not (row.text or row.problem) and annotation.fill and texts.get(row.source):
                annotation.fill(texts[row.source])
                count += 1
        return self.document.copy(self.found, folder), count

    def listing(self) -> str:
        shown = []
        for tier in self.document.tiers[:_TIERS_SHOWN]:
            sample = next((one.text[:40] for one in tier.annotations if one.text), "")
            if not tier.has_points:
                shown.append(f"{tier.name!r} ({len(tier.annotations)}, such as {sample!r})")
        return f"The tiers of {self.file.path}, with their annotations, are: {', '.join(shown)}."

    def _named(self, setting: object) -> list[Tier]:
        given = as_paths(setting) or []
        listed = (name.strip(" '\"") for one in given for name in one.strip("[]").split(","))
        patterns = [unicodedata.normalize("NFC", name) for name in (*given, *listed)]

        def is_named(tier: Tier) -> bool:
            name = unicodedata.normalize("NFC", tier.name)
            return name in patterns or any(fnmatch.fnmatchcase(name, one) for one in patterns)

        return [tier for tier in self.document.tiers if is_named(tier) and not tier.has_points]

    def _only_choice(self) -> list[Tier]:
        """In a file that w2v wrote, that is each voice's utterances."""
        tiers = [tier for tier in self.document.tiers if tier.annotations]
        tiers = [tier for tier in tiers if not (tier.has_points or tier.has_vocabulary)]
        spoken = [tier for tier in tiers if tier.name.rpartition(" - ")[2] == UTTERANCES]
        voices = [tier.name.removesuffix(UTTERANCES) for tier in spoken]
        written = {voice + name for voice in voices for name in (UTTERANCES, *BENEATH)}
        if all(tier.name in written for tier in tiers):
            return spoken
        if len(tiers) > 1:
            raise W2VError(
                "Several tiers could be the transcript. Give tier=NAME, or for a tier a speaker "
                f"tier=[A,B] or a pattern such as 'tier=tx@*'. {self.listing()} To read a "
                "folder's audio alone, give tier=none."
            )
        return tiers

    def _find_media(self, config: SourceConfig) -> None:
        """The recording is the first linked one that exists, or else one of the same stem."""
        roots = roots_of(self.file.path, config)
        folder = str(self.file.path.parent)
        roots = replace(roots, folders=tuple(filter(None, (roots.audio_root, folder))))
        media = self.document.media or [Medium([])]
        order = sorted(range(len(media)), key=lambda number: not media[number].is_audio)
        self.found: dict[int, str] = {}
        for number in order:
            if path := next(filter(roots.has, media[number].paths), None):
                self.found[number] = absolute(roots.locate(path)[0])
        first = next(iter(self.found), order[0])
        names = [os.path.basename(path) for path in media[first].paths] + [self.file.path.name]
        if not self.found:
            stems = dict.fromkeys([*map(id_from_path, names), self.file.id])
            beside = (s + end for s in stems for one in _SUFFIXES for end in (one, one.upper()))
            elsewhere = (self.file.audio_by_stem.get(stem, []) for stem in stems)
            paths = itertools.chain(beside, (only[0] for only in elsewhere if len(only) == 1))
            if path := next(filter(roots.has, paths), None):
                self.found[first] = absolute(roots.locate(path)[0])
        expected = names[0] if len(names) > 1 else f"{self.file.path.stem}.wav"
        self.recording = self.found.get(first) or join(folder, expected)
        self._origin = media[first].origin


def read_annotations(
    files: Sequence[AnnotationFile], config: SourceConfig, audio: Iterable[Listed] = ()
) -> Iterator[Listed]:
    """Their rows, and then those of `audio` that no file describes."""
    described = set()
    names: list[str] = []
    lacking = []
    for file in files:
        annotated = Annotated(file, config)
        rows = [row for row, _ in annotated.rows()]
        yield from rows or [Utterance(file.id, annotated.recording)]
        described |= set(map(_without_suffix, [str(file.path), *annotated.found.values()]))
        names += [repr(tier.name) for tier in annotated.tiers]
        if not annotated.tiers:
            lacking.append(annotated.listing())
    require(
        names or config.tier is None, f"tier={config.tier} matches no tier. {''.join(lacking[:1])}"
    )
    if names:
        logger.info(f"Reading the tiers {list_files(names)}.")
    if lacking:
        logger.warning(
            f"{len(lacking)} of the {len(files)} annotation files have no tier to read, so their "
            f"recordings are whole rows without text. {lacking[0]}"
        )
    yield from (row for row in audio if _without_suffix(utterance_of(row).path) not in described)


def _speaker_of(tier: Tier, is_alone: bool) -> str | None:
    """A tier's whole name is a speaker's only beside others, as a lone one may be "text"."""
    name = tier.name.removesuffix(f" - {UTTERANCES}").rpartition("@")[2]
    return tier.speaker or (None if is_alone and name == tier.name else name or None)


def _without_suffix(path: str) -> str:
    return id_from_path(str(as_place(path).resolve()))
