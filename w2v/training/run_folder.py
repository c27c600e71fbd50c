"""A run's folder: its lock, its copy of the corpus's index, and whether its run may resume."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from w2v.checkpoints import CheckpointSource, open_checkpoint
from w2v.checkpoints.folder import LAST, CheckpointWriter, is_run, latest_checkpoint, newest_whole
from w2v.checkpoints.native import Checkpoint, without_folders
from w2v.data.corpus import Indexes, open_corpora, scan_corpora
from w2v.data.index import UNUSABLE, CorpusIndex, stable_hash
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.migrations import earlier_id
from w2v.tasks.base import Vocabulary
from w2v.training.config import TrainConfig
from w2v.utils import places
from w2v.utils.files import remove_partial_files, write_text
from w2v.utils.locks import locked
from w2v.utils.log import counted
from w2v.utils.process import heartbeat
from w2v.utils.settings import changes, deciding_values, escaped, flatten, map_nested
from w2v.utils.stored import DamagedFile

logger = logging.getLogger(__name__)

_ADVICE = (
    "Undo that to resume. To carry the weights into a new run, give a new run_dir=, and this one "
    "as init_from= for train, or as checkpoint= for finetune."
)


class RunFolder:
    """Only rank 0 writes here."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.path = config.run_path
        self.writer = CheckpointWriter(
            self.path / "checkpoints", config.trainer.keep_checkpoints, config.trainer.keep_every
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        def give_way() -> None:
            logger.error(f"error: another machine has taken over {self.path}, so this run ends.")
            os._exit(1)  # a save would land among the other machine's checkpoints

        with locked(self.path / ".lock", self.path, "run_dir", "run", give_way):
            if not is_run(self.path) and not latest_checkpoint(self.path):
                self._check_is_unused()  # before anything is written, the log included
            try:
                yield
            finally:
                self.writer.close()

    def checkpoint_to_resume(self, source: CheckpointSource | None) -> Path | None:
        """None for a new run. Refuses to resume a different run."""
        for folder in (self.path, self.writer.folder):
            remove_partial_files(folder)
        if not (newest := newest_whole(self.writer.folder)):
            return None
        path, checkpoint = newest
        checkpoint.check_resumable(path)
        check_same_run(checkpoint, self.config, source)
        return path

    def indexes_to_resume(self, checkpoint: Checkpoint) -> Indexes:
        """Scan the corpus again, and refuse it if the run's plan cannot go on with it."""
        digests = checkpoint.corpus
        sources = [checkpoint.config[name] for name in ("data", "valid")]
        has_same_sources = sources == [self.config.data, self.config.valid]
        trusted = checkpoint.trusts_index and has_same_sources
        try:
            indexes = scan_corpora(open_corpora(self.config), self.config)
        except W2VError as error:
            if not (checkpoint.falls_back_on_index and has_same_sources):
                raise
            logger.warning(f"This run keeps its own index. A new run would be refused: {error}")
            return {name: self._stored_index(name) for name in digests}
        for name in sorted(set(indexes) ^ set(digests)):
            began = "with" if name in digests else "without"
            raise W2VError(f"The run in {self.path} began {began} {name}=. {_ADVICE}")
        for name, index in indexes.items():
            if trusted or index.digest() != digests[name]:
                indexes[name] = _reconcile(name, self._stored_index(name), index, trusted)
        return indexes

    def write_settings(self, config: TrainConfig) -> None:
        write_text(self.path / "config.yaml", OmegaConf.to_yaml(escaped(config.to_dict())))

    def save_indexes(self, indexes: Indexes) -> None:
        for name, index in indexes.items():
            index.save(self._index_path(name))

    def load_indexes(self, names: list[str]) -> Indexes:
        for name in names:
            require(
                self._index_path(name).is_file(),
                f"This machine does not see rank 0's {self.path}. Put run_dir on a file system "
                "that all nodes share.",
            )
        return {name: CorpusIndex.load(self._index_path(name), verify=False) for name in names}

    def _check_is_unused(self) -> None:
        for name in ("config.yaml", "metrics.jsonl", "rejected.tsv"):
            require(
                not (self.path / name).exists(),
                f"{self.path} has a {name} that is not a w2v run's. Choose another run_dir.",
            )
        require(
            self.config.init_from or not any(self.path.glob("checkpoint*.pt")),
            f"{self.path} holds another toolkit's checkpoints, which w2v cannot resume. Start from "
            "one's weights with init_from=, or choose another run_dir.",
        )

    def _stored_index(self, name: str) -> CorpusIndex:
        try:
            return CorpusIndex.load(self._index_path(name))
        except DamagedFile as error:
            raise W2VError(f"The corpus in {name}= has changed. {_ADVICE}") from error

    def _index_path(self, name: str) -> Path:
        return self.path / f"{name}.index"


def check_same_run(
    stored: Checkpoint, config: TrainConfig, source: CheckpointSource | None
) -> None:
    """Refuse other settings than the stored run's, or other starting weights."""
    # Through the dataclasses, so that a setting that is newer than the run has its default.
    before = flatten(TrainConfig.from_dict(stored.config).to_dict())
    changed = changes(before, deciding_values(config))
    if best_by := config.trainer.best_by:  # scores on two different sets cannot be ranked together
        group = best_by.partition("_")[0]
        now = flatten(map_nested(without_folders, config.to_dict()[group]), group)
        changed += changes(map_nested(without_folders, before), now)
    if changed:
        raise W2VError(f"{config.run_dir} holds a different run: {'; '.join(changed)}. {_ADVICE}")

    runs_last = (config.run_path / "checkpoints" / LAST).resolve()
    if not source or any(file.resolve() == runs_last for file in source.files):
        return
    start_digest = stored.start_digest
    if before["init_from"] and not start_digest:  # only the earlier source itself can be compared
        if config.init_from == before["init_from"]:
            return
        try:
            start_digest = open_checkpoint(before["init_from"]).digest()
        except W2VError:
            logger.info(f"{before['init_from']} is gone, so {source} is taken for its new place.")
            return
    origin = before["init_from"] or "random weights"
    if origin == str(source):
        origin = f"an earlier state of {source}"
    require(
        source.digest() == start_digest,
        f"The run in {config.run_dir} started from {origin}, and the encoder in {source} has other "
        f"weights. To start from those, give a new run_dir=. To resume the run that is there, give "
        f"{config.run_dir} in place of {source}.",
    )


def check_vocabulary(before: Vocabulary, now: Vocabulary) -> None:
    same_text = before.get("digest") == now.get("digest")
    what = "tokens, lexicon or graph" if same_text else "transcripts"
    require(_is_same(before, now), f"The {what} have changed since the run began. {_ADVICE}")


def _is_same(before: Any, now: Any) -> bool:
    """Compares plain values up to rounding, as another machine may sum floats differently."""
    if before == now:
        return True
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(_is_same(before[key], now[key]) for key in now)
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(_is_same, before, now))
    are_floats = isinstance(before, float) and isinstance(now, float)
    return are_floats and math.isclose(before, now, abs_tol=1e-12)


def _reconcile(name: str, before: CorpusIndex, now: CorpusIndex, trusted: bool) -> CorpusIndex:
    """The index to resume with: the run's own rows and lengths, with today's paths and text.

    Files that broke, vanished or were mended must not stop a requeued job, so the run keeps its
    plan, and rejects what it can no longer read. Any other change is refused, unless the stored
    index is `trusted`. Such an index also keeps its transcripts.
    """
    rows_now = _matching_rows(before, now)  # for each of `before`; -1 if it is not listed
    listed = rows_now >= 0
    was_usable = before.samples != UNUSABLE
    is_usable = listed & (now.samples[rows_now] != UNUSABLE)
    relocate = _relocation(before, now, rows_now)

    exists = functools.cache(places.exists)  # cached, because all rows of a shard share its path
    # A damaged shard lists only some of its rows.
    was_damaged = {relocate(row) for row in before.damaged_shards()}
    is_damaged = {now[row].path for row in now.damaged_shards()}

    added = np.setdiff1d(np.flatnonzero(now.samples != UNUSABLE), rows_now).tolist()
    added = [row for row in added if now[row].path not in was_damaged]
    resized = np.flatnonzero(was_usable & is_usable & (before.samples != now.samples[rows_now]))
    # A row whose sound has another place on the clock today keeps the cut that the run began with.
    resized = resized[[before[row].gaps == now[rows_now[row]].gaps for row in resized]]
    unlisted = np.flatnonzero(was_usable & ~listed)
    removed = [row for row in unlisted if exists(path := relocate(row)) and path not in is_damaged]
    refusals = [
        f"{len(rows)} {what}, such as {index[rows[0]].where}"
        for what, index, rows in (
            ("added", now, added),
            ("of another length", now, rows_now[resized.astype(int)].tolist()),
            ("no longer listed", before, removed),
        )
        if rows
    ]
    if refusals and not trusted:
        raise W2VError(f"The corpus in {name}= has changed: {'; '.join(refusals)}. {_ADVICE}")

    def refreshed(row: int) -> Utterance:
        heartbeat()
        if not listed[row]:
            return before[row]._replace(path=relocate(row))
        today = now[rows_now[row]]
        # A file that is missing has the first path that was tried, which may not be its place.
        path = today.path if is_usable[row] or exists(today.path) else relocate(row)
        if today.member and not is_usable[row]:  # neither its text nor its place can be trusted
            return before[row]._replace(path=path)
        text = before[row].text if trusted else today.text
        return before[row]._replace(path=path, text=text, member=today.member)

    index = before.with_utterances(map(refreshed, range(len(before))))
    if trusted:
        logger.info(f"This run keeps its own index of {name}=, as it was when the run began.")
        return index
    lost = np.flatnonzero(was_usable & ~is_usable)
    if len(lost):
        what = f"{counted(len(lost), 'utterance')} went missing or bad, such as "
        what += index[lost[0]].where
    else:
        what = "only its order or its unusable files differ"
    logger.info(f"The corpus in {name}= has changed: {what}. The run keeps its plan.")
    mended = np.count_nonzero(now.samples != UNUSABLE) - np.count_nonzero(was_usable & is_usable)
    if mended > 0:
        logger.info(
            f"{counted(int(mended), 'utterance')} that can be read now will stay out of it. For "
            "those, give a new run_dir= and init_from= this one."
        )
    return index


def _matching_rows(before: CorpusIndex, now: CorpusIndex) -> np.ndarray:
    """Matches by id, within the same corpus if possible, because two corpora may share ids."""
    keys = now.keys.copy()
    for row in np.flatnonzero(~np.isin(keys, before.keys)):
        heartbeat()
        keys[row] = stable_hash(earlier_id(now[row].id))
    anywhere = _nth_equal(before.keys, keys)
    within = _nth_equal(before.keys + before.corpus, keys + now.corpus)
    return np.where(within >= 0, within, np.where(np.isin(anywhere, within), -1, anywhere))


def _nth_equal(wanted: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For the nth row of `wanted` with some key, the nth row of `keys` with it, or -1."""
    wanted_order = np.argsort(wanted, kind="stable")
    order = np.argsort(keys, kind="stable")
    ordered = wanted[wanted_order]
    nth = np.arange(len(wanted)) - np.searchsorted(ordered, ordered)
    positions = np.searchsorted(keys[order], ordered) + nth
    candidates = order[positions.clip(max=len(keys) - 1)]
    rows = np.empty(len(wanted), np.int64)
    rows[wanted_order] = np.where(
        (positions < len(keys)) & (keys[candidates] == ordered), candidates, -1
    )
    return rows


def _relocation(
    before: CorpusIndex, now: CorpusIndex, rows_now: np.ndarray
) -> Callable[[int | np.integer], str]:
    """Where a row of `before` would be today, going by how one row of its corpus has moved."""
    matched = np.flatnonzero((rows_now >= 0) & (now.samples[rows_now] != UNUSABLE))
    corpora, first = np.unique(before.corpus[matched], return_index=True)
    moves = {}
    for corpus, row in zip(corpora.tolist(), matched[first], strict=True):
        old = before[row].path.split("/")
        new = now[rows_now[row]].path.split("/")
        while len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
            old.pop()
            new.pop()
        moves[corpus] = "/".join(old), "/".join(new)

    def relocate(row: int | np.integer) -> str:
        path = before[row].path
        old, new = moves.get(int(before.corpus[row]), ("", ""))
        return new + path.removeprefix(old) if f"{path}/".startswith(f"{old}/") else path

    return relocate
