"""The store of `w2v transcribe` and `w2v align`, and the files that it ends in.

Jobs append each utterance's words to a hidden journal. The job that finds the journal complete
writes the output from it, one utterance at a time, and deletes it.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import ClassVar

import numpy as np

from w2v.checkpoints import CheckpointSource
from w2v.data.index import stable_hash
from w2v.data.sources import open_source
from w2v.data.sources.annotations import Annotated, AnnotationFile
from w2v.data.sources.elan import write_eaf
from w2v.data.sources.praat import write_text_grid
from w2v.data.stores.base import Entry, Journal, Names, Rejection, Row, Rows, Store
from w2v.data.utterance import Reject, Utterance
from w2v.errors import require
from w2v.inference.alignments import ctm_id
from w2v.inference.passes import PassConfig
from w2v.inference.segments import segment_table
from w2v.inference.tiers import tiers_of
from w2v.inference.timed_text import FORMATS, SEGMENTS, Hypotheses, Transcript, Word, in_voices
from w2v.utils.cache import cache_folder, digest_of
from w2v.utils.files import beside
from w2v.utils.lines import id_from_path
from w2v.utils.locks import in_turn
from w2v.utils.log import counted, exact_bytes, print_result
from w2v.utils.outputs import Output, check_replaceable, output_path
from w2v.utils.places import absolute, file_stamp
from w2v.utils.settings import (
    check_choice,
    check_range,
    deciding_values,
    free_setting,
    paths_of,
    setting,
)

logger = logging.getLogger(__name__)

_UNWRITTEN_SECONDS = 1.0  # results that come this soon after a write wait for the next one
_PRINTED_AT_ONCE = 1000  # utterances; standard output is flushed after each such group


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


def recipe_of(config: PassConfig, checkpoint: CheckpointSource) -> str:
    """A digest of all but the rows that decides the words. Call it before the model is loaded."""
    outline = checkpoint.outline
    parts = [asdict(outline.config), outline.task, outline.vocabulary]
    model = json.dumps(parts, default=lambda array: array.tolist())
    inputs = paths_of(config, "input")
    stamps = [file_stamp(path) for path in inputs if os.path.isfile(path)]
    settings = deciding_values(config), config.encoding  # which decides how those files are read
    return digest_of((checkpoint.digest(), model, stamps, settings, version("w2v")))


class TranscriptStore(Store[Hypotheses]):
    """`publish` is called once every row has an entry. It reads them, and calls `write`."""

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
        self.rows = rows
        self._transcript = functools.partial(
            Transcript, calibrated=calibrated, is_aligned=is_aligned
        )
        self._config = config
        self._output = output
        self._format = FORMATS[str(config.format)]
        self._recipe = recipe
        self._publish = publish
        self._journal = Journal(self._journal_folder())
        self.out = output.path if output else self._journal.folder
        self.lock_folders = [self._journal.folder]
        self._keys: list[int] = []  # of each row's entry
        self._unwritten: list[Entry] = []
        self._written_at = time.monotonic()
        self._places: dict[int, tuple[Path, int]] = {}  # of the entries in the journal, by key
        self._reasons: dict[int, str] = {}  # of the rejects, by key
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
        self._check_files()

    def groups(self) -> np.ndarray:
        return np.arange(len(self.rows))

    def missing(self, share: np.ndarray) -> np.ndarray:
        """A row that was rejected counts as missing, so it is tried again."""
        self._keys = [stable_hash(f"{self._recipe} {row.fingerprint}") for row in self.rows]
        self._read_journal()
        is_done = [self._keys[number] in self._places for number in share.tolist()]
        return share[~np.array(is_done, bool)]

    def put(self, row: Row, result: Hypotheses | Reject) -> None:
        outcome = {"reason": result.reason} if isinstance(result, Reject) else {"words": result}
        self._unwritten.append({"key": self._keys[row.number]} | outcome)
        # Short clips come in bursts, and a write for each would take a good part of their time.
        if time.monotonic() - self._written_at > _UNWRITTEN_SECONDS:
            self.close()

    def close(self) -> None:
        """Add the waiting entries to the journal. More may be put afterwards."""
        unwritten, self._unwritten = self._unwritten, []
        self._written_at = time.monotonic()
        if unwritten:
            self._journal.append(*unwritten)

    def finish(self) -> list[Rejection]:
        self._read_journal()
        done = 0
        rejects = []
        for number, key in enumerate(self._keys):
            if key in self._places:
                done += 1
            elif key in self._reasons:
                rejects.append((self.rows.index[number].where, self._reasons[key]))
        if remaining := len(self.rows) - done - len(rejects):
            logger.info(
                f"Other jobs have {counted(remaining, 'utterance')} of this corpus. The job that "
                "finishes last writes the output."
            )
            return rejects
        with in_turn(self._journal.folder / "finish", self.out):
            # Two jobs may finish together. The second then finds the journal deleted.
            files = {file for file, _ in self._places.values()}
            if files and all(file.exists() for file in files):
                self._check_files()  # somebody may have made one while the work went on
                self._publish(self)
                for where, reason in rejects:
                    logger.info(f"no words for {where} ({reason})")
            for file in self._journal.files():
                file.unlink()
        return rejects

    def transcripts(
        self, choice: int = 0, numbers: Sequence[int] | None = None
    ) -> Iterator[tuple[Row, Transcript]]:
        """Of all rows, or of those with these `numbers`. `choice` picks one setting of a sweep."""
        keys = self._keys if numbers is None else [self._keys[number] for number in numbers]
        entries = self._journal.read(self._places[key] for key in keys if key in self._places)
        for row in self.rows if numbers is None else self.rows.take(numbers):
            name = self.rows.distinct_id(row.utterance)
            if (key := self._keys[row.number]) in self._places:
                words = next(entries)["words"][choice]
                yield row, self._transcript(name, [Word(*fields) for fields in words])
            else:
                yield row, self._transcript(name, problem=self._reasons[key])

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
            transcripts = self.transcripts(choice, self._recordings[recording])
            if not (usable := [(row, one) for row, one in transcripts if not one.problem]):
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

    def _write_lines(self, lines: Iterable[str]) -> None:
        self._write_file(self._output.path if self._output else None, lines)
        if self._output:
            logger.info(f"Wrote {self._output.path}.")

    def _write_file(self, path: Path | None, lines: Iterable[str]) -> None:
        if not path:
            lines = iter(lines)
            while group := list(itertools.islice(lines, _PRINTED_AT_ONCE)):
                print_result("".join(group))
            return
        with output_path(path, self.scratch) as partial, partial.open("wb") as file:
            file.writelines(map(exact_bytes, lines))

    def _recording_files(self) -> Iterator[tuple[Path | None, Utterance]]:
        """Each file with its recording. Rejects are included, so that no name depends on them."""
        names = Names(self._recordings, spaces=True)
        for recording in self._recordings:
            path = self._output.path if self._output else None
            if path and self._output and self._output.is_folder:
                path = path / (names(recording) + self._format.extensions[0])
            yield path, recording

    def _check_files(self) -> None:
        files = [self._output.path] if self._output else []
        if self._format.is_per_recording:
            files = [
                path
                for path, recording in self._recording_files()
                if path
                and any(row.is_usable for row in self.rows.take(self._recordings[recording]))
            ]
        check_replaceable(files, self._config.overwrite)

    def _read_journal(self) -> None:
        self._places.clear()
        self._reasons.clear()
        for entry, place in self._journal.entries():
            if "words" in entry:
                self._places[entry["key"]] = place
            else:
                self._reasons[entry["key"]] = entry["reason"]

    def _journal_folder(self) -> Path:
        if output := self._output:
            return output.path / ".words" if output.is_folder else beside(output.path, "words")
        config = self._config
        job = digest_of((self._recipe, os.getcwd(), config.sources(), config.format))
        folder = cache_folder() / "words"
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder / job
        return Path(tempfile.mkdtemp(prefix="w2v-"))  # no later job can resume from this one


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
