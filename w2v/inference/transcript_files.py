"""The store of `w2v transcribe` and `w2v align`, and the files that it ends in."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from w2v.data.audio.read import length_of
from w2v.data.sources import open_source
from w2v.data.sources.annotations import Annotated, AnnotationFile
from w2v.data.sources.elan import write_eaf
from w2v.data.sources.praat import write_text_grid
from w2v.data.stores.base import Names, Row, Rows
from w2v.data.utterance import Reject, Utterance
from w2v.errors import require
from w2v.inference.alignments import ctm_id
from w2v.inference.journal_store import PublishingStore
from w2v.inference.passes import PassConfig
from w2v.inference.segments import segment_table
from w2v.inference.tiers import tiers_of
from w2v.inference.timed_text import FORMATS, SEGMENTS, Hypotheses, Transcript, Word, in_voices
from w2v.utils.lines import id_from_path
from w2v.utils.log import counted
from w2v.utils.outputs import Output
from w2v.utils.places import absolute
from w2v.utils.settings import (
    SAMPLE_RATE,
    check_choice,
    check_range,
    free_setting,
    setting,
)

logger = logging.getLogger(__name__)


@dataclass
class TranscriptFilesConfig(PassConfig):
    formats: ClassVar[tuple[str, ...]]  # the first is the default

    out: str | None = setting(
        None,
        "a file, or a folder for a file a recording; null: the terminal",
        common=True,
        role="output",
    )
    format: str | None = free_setting(None, "null: by the extension of out")
    # Segments are cut from the stored times, so a resume may change these two.
    segment_seconds: float = free_setting(15.0, "the longest segment, or utterance in a tier")
    min_confidence: float = free_setting(
        0.0, "format=segments: leave out those whose words' mean confidence is lower"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        extension = Path(self.out or "").suffix.lower()
        named = (name for name in self.formats if extension in _extensions(name))
        self.format = (self.format or next(named, self.formats[0])).lower()
        check_choice("", self, "format", self.formats)
        check_range("", self, "segment_seconds", at_least=1, below=1e6)
        check_range("", self, "min_confidence", at_least=0, below=1)
        require(
            not self.min_confidence or FORMATS[self.format] is SEGMENTS,
            f"min_confidence chooses among segments, and format={self.format} keeps every word. "
            "Give format=segments out=FILE.tsv, or leave min_confidence out.",
        )

    def output(self) -> Output | None:
        if not self.out:
            return None
        out = Path(self.out).expanduser()
        name = str(self.format)
        if FORMATS[name].is_per_recording and (out.is_dir() or not out.suffix):
            extension = FORMATS[name].extensions[0]
            return Output(out, f"a folder of {extension} files", files=out.rglob(f"*{extension}"))
        return Output(out, f"format={name}", _extensions(name))


def _extensions(name: str) -> list[str]:
    return [extension.lower() for extension in FORMATS[name].extensions]


class TranscriptStore(PublishingStore[Hypotheses]):
    """`publish` is called once every row has an entry. It reads them, and calls `write`."""

    noun = "words"

    def __init__(
        self,
        rows: Rows,
        config: TranscriptFilesConfig,
        output: Output | None,
        recipe: str,
        publish: Callable[["TranscriptStore"], None],
        *,
        calibrated: bool = False,
        is_aligned: bool = False,
    ) -> None:
        super().__init__(rows, config, output, recipe, str(config.format))
        self._transcript = functools.partial(
            Transcript, calibrated=calibrated, is_aligned=is_aligned
        )
        self._config = config
        self._format = FORMATS[str(config.format)]
        self._publish = publish
        self._recordings: dict[Utterance, list[int]] = defaultdict(list)  # with their rows
        self._is_aligned = is_aligned
        # The annotation files that are copied and filled. Each stands in for its recording.
        self._originals: dict[Utterance, AnnotationFile] = {}

    def claim(self) -> None:
        if self._config.format == "ctm":
            _check_ctm_ids(map(self.rows.distinct_id, self.rows.index))
        if self._format.is_per_recording:
            originals = dict(self._annotated_rows())
            for number, utterance in enumerate(self.rows.index):
                original = originals.get((utterance.id, utterance.source))
                self._recordings[original or _recording_of(utterance)].append(number)
            require(
                len(self._recordings) == 1 or (self._output and self._output.is_folder),
                f"A file of format={self._config.format} describes one recording, and data= has "
                f"{len(self._recordings)}. For a file each, give out=FOLDER "
                f"format={self._config.format}.",
            )
        super().claim()

    def publish(self) -> None:
        self._publish(self)

    def transcripts(
        self, choice: int = 0, numbers: Sequence[int] | None = None
    ) -> Iterator[tuple[Row, Transcript]]:
        """Of all rows, or of those with these `numbers`. `choice` picks one setting of a sweep."""
        for row, result in self.results(numbers):
            name = self.rows.distinct_id(row.utterance)
            if isinstance(result, Reject):
                yield row, self._transcript(name, problem=result.reason)
            else:
                yield row, self._transcript(name, [Word(*fields) for fields in result[choice]])

    def write(self, choice: int = 0, with_rejects: bool = True) -> None:
        if self._format is SEGMENTS:
            limits = self._config.segment_seconds, self._config.min_confidence
            self._write_lines(segment_table(self.rows.index, self.transcripts(choice), *limits))
            return
        if of_utterance := self._format.of_utterance:
            transcripts = (t for _, t in self.transcripts(choice) if with_rejects or not t.problem)
            self._write_lines(map(of_utterance, transcripts))
            return
        filled = []  # how many annotations, in each copy
        for path, recording in self._recording_files():
            results = self.transcripts(choice, self._recordings[recording])
            if not (usable := [(row, one) for row, one in results if not one.problem]):
                continue
            folder = path.parent if path else Path.cwd()
            if original := self._originals.get(recording):
                texts = {row.utterance.source: transcript.text for row, transcript in usable}
                text, count = Annotated(original, self._config).filled(texts, folder)
                filled.append(count)
            else:
                text = self._of_recording(recording, usable, folder)
            self._write_file(path, [text])
        if filled:
            logger.info(
                f"Filled {counted(sum(filled), 'empty annotation')} in copies of "
                f"{counted(len(filled), 'file')}, and kept all else."
            )
        logger.info(f"Wrote {self._config.out or 'to standard output'}.")

    def _of_recording(
        self, recording: Utterance, transcripts: list[tuple[Row, Transcript]], folder: Path
    ) -> str:
        turns = [
            (row, [word.shifted(row.utterance.offset) for word in transcript.words])
            for row, transcript in transcripts
        ]
        seconds = max(row.utterance.offset + row.seconds for row, _ in turns)
        if of_recording := self._format.of_recording:
            voiced = in_voices([(row.utterance.speaker, words) for row, words in turns])
            return of_recording(list(voiced), seconds)
        tiers = list(tiers_of(turns, self._config.segment_seconds, with_flags=self._is_aligned))
        if self._config.format == "eaf":
            return write_eaf(tiers, None if recording.member else absolute(recording.path), folder)
        ends = (annotation.end for tier in tiers for annotation in tier.annotations)
        if any(row.utterance.is_segment for row, _ in turns):  # Praat wants the whole recording
            end = turns[0][0].utterance.on_clock(length_of(recording) / SAMPLE_RATE)
            seconds = max(seconds, end)
        return write_text_grid(tiers, max([round(seconds, 3), *ends]))

    def _annotated_rows(self) -> Iterator[tuple[tuple[str, str], Utterance]]:
        """The id and source of each row that comes from a file of the output's own format."""
        if self._is_aligned or not self._format.has_tiers:
            return
        for name in self._config.sources():
            for file in open_source(name, self._config).annotation_files:
                if file.path.suffix.lower() == f".{self._config.format}":
                    original = Utterance(id_from_path(str(file.path)), str(file.path))
                    for row, _ in Annotated(file, self._config).rows():
                        self._originals[original] = file
                        yield (row.id, row.source), original

    def _recording_files(self) -> Iterator[tuple[Path | None, Utterance]]:
        """Each file with its recording. Rejects are included, so that no name depends on them."""
        names = Names(self._recordings, spaces=True)
        for recording in self._recordings:
            path = self._output.path if self._output else None
            if path and self._output and self._output.is_folder:
                path = path / (names(recording) + self._format.extensions[0])
            yield path, recording

    def files(self) -> list[Path]:
        if not self._format.is_per_recording:
            return super().files()
        return [
            path
            for path, recording in self._recording_files()
            if path and any(row.is_usable for row in self.rows.take(self._recordings[recording]))
        ]


def _recording_of(utterance: Utterance) -> Utterance:
    name = id_from_path(utterance.member.name if utterance.member else utterance.path)
    name += "" if utterance.channel is None else f".{utterance.channel}"
    return Utterance(name, utterance.path, channel=utterance.channel, member=utterance.member)


def _check_ctm_ids(ids: Iterable[str]) -> None:
    originals: dict[str, str] = {}
    for name in ids:
        other = originals.setdefault(ctm_id(name), name)
        require(
            other == name,
            f"A CTM file's ids cannot hold spaces, so {other!r} and {name!r} would both be "
            f"{ctm_id(name)}. Rename one, or use format=jsonl.",
        )
    if changed := [name for written, name in originals.items() if written != name]:
        logger.warning(
            f"a CTM file's ids cannot hold spaces, so they become _ in "
            f"{counted(len(changed), 'id')}: {changed[0]!r} is {ctm_id(changed[0])}. format=jsonl "
            "keeps ids exact."
        )
