"""Stores for small results, such as transcripts or labels, which jobs append to a journal."""

import contextlib
import functools
import json
import logging
import os
import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from w2v.checkpoints import CheckpointSource
from w2v.data.index import stable_hash
from w2v.data.stores.base import NOT_WANTED, Journal, Rejection, Result, Row, Rows, Store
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
    """A result for each row, or for each `wanted` one. It holds while its row and `recipe` do."""

    def __init__(
        self, rows: Rows, folder: Path, recipe: str = "", wanted: np.ndarray | None = None
    ) -> None:
        self.rows = rows
        self.out = folder
        self.lock_folders = []  # inside a run, the run's own lock covers the journal
        self._journal = Journal(folder)
        self._recipe = recipe
        self._wanted = np.arange(len(rows)) if wanted is None else wanted
        self._places: dict[int, tuple[Path, int]] = {}  # of the results in the journal, by key
        self._reasons: dict[int, str] = {}  # of the rejects, by key

    def claim(self) -> None:
        self._journal.folder.mkdir(parents=True, exist_ok=True)

    def groups(self) -> np.ndarray:
        groups = np.full(len(self.rows), NOT_WANTED)
        groups[self._wanted] = self._wanted
        return groups

    def missing(self, share: np.ndarray) -> np.ndarray:
        """A row that was rejected counts as missing, so it is tried again."""
        self.read()
        is_done = [self._keys[number] in self._places for number in share.tolist()]
        return share[~np.array(is_done, bool)]

    def put(self, row: Row, result: Result | Reject) -> None:
        outcome = {"reason": result.reason} if isinstance(result, Reject) else {"result": result}
        self._journal.append({"key": self._keys[row.number]} | outcome)

    def finish(self) -> list[Rejection]:
        self.read()
        return [
            (self.rows.index[number].where, self._reasons[key])
            for number, key in enumerate(self._keys)
            if key in self._reasons and key not in self._places
        ]

    def read(self) -> None:
        """Take in what all jobs have appended so far."""
        self._places.clear()
        self._reasons.clear()
        for entry, place in self._journal.entries():
            if "result" in entry:
                self._places[entry["key"]] = place
            elif "reason" in entry:
                self._reasons[entry["key"]] = entry["reason"]

    def results(self, numbers: Sequence[int] | None = None) -> Iterator[tuple[Row, Any]]:
        """A Reject or a result's plain values, for each of all or these rows that has either."""
        keys = self._keys if numbers is None else [self._keys[number] for number in numbers]
        entries = self._journal.read(self._places[key] for key in keys if key in self._places)
        for row in self.rows if numbers is None else self.rows.take(numbers):
            key = self._keys[row.number]
            if key in self._places:
                yield row, next(entries)["result"]
            elif key in self._reasons:
                yield row, Reject(self._reasons[key])

    @functools.cached_property
    def _keys(self) -> list[int]:
        return [stable_hash(f"{self._recipe} {row.fingerprint}") for row in self.rows]


class PublishingStore(JournalStore[Result]):
    """The job that finds the hidden journal complete writes the output from it, and deletes it."""

    noun: ClassVar[str]  # what a result is; it names the journal's folder

    def __init__(
        self, rows: Rows, config: PassConfig, output: Output | None, recipe: str, format: str
    ) -> None:
        self._output = output
        self._overwrite = config.overwrite
        folder = self._journal_folder(digest_of((recipe, os.getcwd(), config.sources(), format)))
        super().__init__(rows, folder, recipe)
        self.out = output.path if output else folder
        self.lock_folders = [folder]

    @abstractmethod
    def publish(self) -> None:
        """Write the output from `results`. It is called once every row has an entry."""

    def files(self) -> list[Path]:
        """Those that `publish` will write."""
        return [self._output.path] if self._output else []

    def claim(self) -> None:
        check_replaceable(self.files(), self._overwrite)

    def finish(self) -> list[Rejection]:
        rejects = super().finish()
        if remaining := sum(key not in self._places for key in self._keys) - len(rejects):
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

    def _write_lines(self, lines: Iterable[str]) -> None:
        self._write_file(self._output.path if self._output else None, lines)
        if self._output:
            logger.info(f"Wrote {self._output.path}.")

    def _write_file(self, path: Path | None, lines: Iterable[str]) -> None:
        if not path:
            for line in lines:
                print_result(line)
            return
        with output_path(path, self.scratch) as partial, partial.open("wb") as file:
            file.writelines(map(exact_bytes, lines))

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
