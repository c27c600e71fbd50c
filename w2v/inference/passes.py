"""One pass over a corpus: sharing it among jobs, resuming, progress, rejects and the exit status.

A command supplies the `Work`, which turns rows into results, and a `Store`, which keeps them.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np

from w2v.checkpoints import CheckpointSource
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.scan import scan
from w2v.data.selection import commonest_reason, lost_with_shards
from w2v.data.sources import open_source
from w2v.data.sources.config import SourceConfig
from w2v.data.stores.base import NOT_WANTED, Rejection, Result, Rows, Store
from w2v.data.utterance import Reject
from w2v.errors import W2VError, require
from w2v.utils.devices import enough_memory
from w2v.utils.files import write_error
from w2v.utils.locks import locked_share
from w2v.utils.log import bar, counted, duration
from w2v.utils.outputs import Output, check_inputs, check_output
from w2v.utils.process import RankInfo
from w2v.utils.settings import (
    SAMPLE_RATE,
    CommandConfig,
    as_paths,
    check_range,
    free_setting,
    paths_of,
    setting,
)

logger = logging.getLogger(__name__)

_SAMPLES_A_MINUTE = 60 * SAMPLE_RATE


class Share(NamedTuple):
    """One job's part of a corpus."""

    shard: int
    shards: int


@dataclass
class PassConfig(CommandConfig, SourceConfig):
    """What every command takes that goes once through a corpus."""

    data: Any = setting(
        None, "a folder, an audio file, a list, shards, or [several]", common=True, role="corpus"
    )
    shard: int | None = free_setting(None, "this job's part of the corpus, from 0")
    shards: int | None = free_setting(None, "the number of parts, for array jobs")
    max_rejected_share: float = free_setting(
        0.05, "the command writes the rest and fails if more utterances are rejected"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require((self.shard is None) == (self.shards is None), "Give shard= and shards= together.")
        check_range("", self, "shards", above=0, below=1e6)
        check_range("", self, "shard", at_least=0, below=self.shards or 1)
        check_range("", self, "max_rejected_share", at_least=0)

    def share(self) -> Share:
        """Under torchrun, the ranks divide whatever shard they were given."""
        ranks = RankInfo.current()
        shards = self.shards or 1
        return Share((self.shard or 0) + shards * ranks.rank, shards * ranks.size)

    def sources(self) -> list[str]:
        return as_paths(self.data) or []


@dataclass
class Work(Generic[Result]):
    # Takes rows' numbers, and yields each with its result, or with the reason why it has none.
    compute: Callable[[np.ndarray], Generator[tuple[int, Result | Reject], None, None]]
    doing: str  # for the progress bar
    summary: Callable[[str], str] | None = None  # for the log, from a phrase such as "3 utterances"
    report: Callable[[], None] = lambda: None  # on the whole output, even if the pass then fails


def run_pass(
    work: Work[Result], store: Store[Result], share: Share, max_rejected_share: float
) -> None:
    """Give the store what it lacks of this job's share of the corpus."""
    advice = "Cut it into shorter rows with a list's start and end"
    with enough_memory(lambda: _longest(store.rows), advice), contextlib.ExitStack() as locks:
        for folder in store.lock_folders:
            store.scratch = locks.enter_context(locked_share(folder, store.out, *share))
        store.claim()
        groups = store.groups()
        assigned = np.flatnonzero((groups != NOT_WANTED) & (groups % share.shards == share.shard))
        todo = store.missing(assigned)
        with contextlib.closing(store):
            succeeded = _compute(work, store, todo) if len(todo) else 0
        if work.summary:
            kept = len(assigned) - len(todo)
            already = f"; {kept} {'was' if kept == 1 else 'were'} there already" if kept else ""
            logger.info(f"{work.summary(counted(succeeded, 'utterance'))}{already}.")
        rejects = store.finish()
        if len(rejects) >= len(store.rows):
            raise W2VError(f"Every utterance was rejected. {commonest_reason(rejects)}")
        work.report()
    _judge(rejects, store.rows.index, max_rejected_share)


def _longest(rows: Rows) -> str:
    """A pass holds one long utterance at a time, so the longest decides the memory it needs."""
    index = rows.index
    row = index.samples.argmax()
    length = duration(index.samples[row] / SAMPLE_RATE)
    return f"this corpus, whose longest utterance is {index[row].where} ({length})"


def _compute(work: Work[Result], store: Store[Result], todo: np.ndarray) -> int:
    """Returns how many rows were not rejected."""
    is_started = np.zeros(len(store.rows), bool)
    rejected = set()
    minutes = round(60 * store.rows.index.hours(todo))
    with (
        bar(work.doing, "min", minutes) as progress,
        contextlib.closing(work.compute(todo)) as results,
    ):
        progress.unit_scale = True
        for number, result in results:
            row = store.rows[number]
            try:
                store.put(row, result)
            except OSError as error:
                raise write_error(store.out, error) from error
            if isinstance(result, Reject):
                rejected.add(number)
            if row.is_usable and not is_started[number]:
                progress.update(row.samples / _SAMPLES_A_MINUTE)
            is_started[number] = True
    return len(todo) - len(rejected)


def _judge(rejects: list[Rejection], index: CorpusIndex, max_rejected_share: float) -> None:
    """A script must not go on as if it had the whole corpus."""
    if not rejects:
        return
    # A shard that is missing or cut off is one reject, however many utterances it had.
    usable = index.samples[index.samples != UNUSABLE]
    usual_samples = float(usable.mean()) if len(usable) else 1.0
    unlisted = round(lost_with_shards(index, usual_samples) / usual_samples)
    count = f"{len(rejects)} of {counted(len(index), 'utterance')}"
    count += f" (and about {unlisted} more in damaged shards)" if unlisted else ""
    share = (len(rejects) + unlisted) / (len(index) + unlisted)
    require(
        share <= max_rejected_share,
        f"{count} were rejected, over the limit of {100 * max_rejected_share:g}%. "
        f"{commonest_reason(rejects)} The rest are written. To accept that, give "
        f"max_rejected_share={math.ceil(100 * share) / 100:g}.",
    )
    logger.warning(f"rejected {count}. {commonest_reason(rejects)}")


def check_before_work(
    output: Output | None, config: PassConfig, checkpoint: CheckpointSource | None = None
) -> None:
    """This comes first, so that a mistake in `out=` costs no time."""

    def inputs() -> Iterator[str | Path]:
        yield from paths_of(config, "input")
        yield from checkpoint.files if checkpoint else []

    if output:
        check_output(output, inputs())


def scan_corpus(config: PassConfig, output: Output | None, **options: Any) -> Rows:
    """Index `data=`, and refuse an output that would replace any of its lists or its audio."""
    sources = [open_source(name, config) for name in config.sources()]
    if output:
        check_inputs(output, (str(file) for source in sources for file in source.files))
    index = scan(sources, **options)
    if output:
        check_inputs(output, index.audio_files())
    return Rows(index)
