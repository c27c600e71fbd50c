"""A store for small results that end in one output, such as transcripts or labels.

Jobs append each utterance's result to a hidden journal. The job that finds the journal complete
writes the output from it, one utterance at a time, and deletes it.
"""

import contextlib
import itertools
import json
import logging
import os
import tempfile
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from w2v.checkpoints import CheckpointSource
from w2v.data.index import stable_hash
from w2v.data.stores.base import Entry, Journal, Rejection, Result, Row, Rows, Store
from w2v.data.utterance import Reject
from w2v.inference.passes import PassConfig
from w2v.utils.cache import cache_folder, digest_of
from w2v.utils.files import beside
from w2v.utils.locks import in_turn
from w2v.utils.log import counted, exact_bytes, print_result
from w2v.utils.outputs import Output, check_replaceable, output_path
from w2v.utils.places import file_stamp
from w2v.utils.settings import deciding_values, paths_of

logger = logging.getLogger(__name__)

_UNWRITTEN_SECONDS = 1.0  # results that come this soon after a write wait for the next one
_PRINTED_AT_ONCE = 1000  # utterances; standard output is flushed after each such group


def recipe_of(config: PassConfig, checkpoint: CheckpointSource) -> str:
    """A digest of all but the rows that decides the results. Call it before the model is loaded."""
    outline = checkpoint.outline
    parts = [asdict(outline.config), outline.task, outline.vocabulary]
    model = json.dumps(parts, default=lambda array: array.tolist())
    inputs = paths_of(config, "input")
    stamps = [file_stamp(path) for path in inputs if os.path.isfile(path)]
    settings = deciding_values(config), config.encoding  # which decides how those files are read
    return digest_of((checkpoint.digest(), model, stamps, settings, version("w2v")))


class JournalStore(Store[Result]):
    noun: ClassVar[str]  # what a result is; it names the journal's folder and its entries' field

    def __init__(
        self, rows: Rows, config: PassConfig, output: Output | None, recipe: str, format: str
    ) -> None:
        self.rows = rows
        self._output = output
        self._overwrite = config.overwrite
        self._recipe = recipe
        job = digest_of((recipe, os.getcwd(), config.sources(), format))
        self._journal = Journal(self._journal_folder(job))
        self.out = output.path if output else self._journal.folder
        self.lock_folders = [self._journal.folder]
        self._keys: list[int] = []  # of each row's entry
        self._unwritten: list[Entry] = []
        self._written_at = time.monotonic()
        self._places: dict[int, tuple[Path, int]] = {}  # of the entries in the journal, by key
        self._reasons: dict[int, str] = {}  # of the rejects, by key

    @abstractmethod
    def publish(self) -> None:
        """Write the output from `results`. It is called once every row has an entry."""

    def files(self) -> list[Path]:
        """Those that `publish` will write."""
        return [self._output.path] if self._output else []

    def claim(self) -> None:
        check_replaceable(self.files(), self._overwrite)

    def groups(self) -> np.ndarray:
        return np.arange(len(self.rows))

    def missing(self, share: np.ndarray) -> np.ndarray:
        """A row that was rejected counts as missing, so it is tried again."""
        self._keys = [stable_hash(f"{self._recipe} {row.fingerprint}") for row in self.rows]
        self._read_journal()
        is_done = [self._keys[number] in self._places for number in share.tolist()]
        return share[~np.array(is_done, bool)]

    def put(self, row: Row, result: Result | Reject) -> None:
        outcome = {"reason": result.reason} if isinstance(result, Reject) else {self.noun: result}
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
                check_replaceable(self.files(), self._overwrite)  # one may have appeared meanwhile
                self.publish()
                for where, reason in rejects:
                    logger.info(f"no {self.noun} for {where} ({reason})")
            for file in self._journal.files():
                file.unlink()
        return rejects

    def results(self, numbers: Sequence[int] | None = None) -> Iterator[tuple[Row, Any]]:
        """Of all rows, or of those with these `numbers`: a Reject, or the result's plain values."""
        keys = self._keys if numbers is None else [self._keys[number] for number in numbers]
        entries = self._journal.read(self._places[key] for key in keys if key in self._places)
        for row in self.rows if numbers is None else self.rows.take(numbers):
            key = self._keys[row.number]
            yield (
                row,
                next(entries)[self.noun] if key in self._places else Reject(self._reasons[key]),
            )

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

    def _read_journal(self) -> None:
        self._places.clear()
        self._reasons.clear()
        for entry, place in self._journal.entries():
            if self.noun in entry:
                self._places[entry["key"]] = place
            else:
                self._reasons[entry["key"]] = entry["reason"]

    def _journal_folder(self, job: str) -> Path:
        if output := self._output:
            path = output.path
            return path / f".{self.noun}" if output.is_folder else beside(path, self.noun)
        folder = cache_folder() / self.noun
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder / job
        return Path(tempfile.mkdtemp(prefix="w2v-"))  # no later job can resume from this one
