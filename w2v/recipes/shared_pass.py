"""A pass over a corpus inside a run, which the run's ranks share."""

import contextlib
import time
from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np

from w2v.data.stores.base import Result, Store
from w2v.data.utterance import Reject
from w2v.inference.passes import Share, Work, run_pass
from w2v.training.distributed.process_group import ProcessGroup

_VOTE_SECONDS = 2.0  # after every row, a vote would make the ranks compute their batches in turn


class Stopped(Exception):
    """A rank was signalled."""


def run_shared_pass(
    work: Work[Result],
    store: Store[Result],
    group: ProcessGroup,
    stop_requested: Callable[[], bool] = lambda: False,
) -> None:
    """It returns once all ranks are done. They vote as they go, so no wait outlasts a batch."""

    def is_any_rank_busy(is_busy: bool) -> bool:
        votes = group.sum({"busy": np.array(is_busy), "stop": np.array(stop_requested())})
        if votes["stop"]:
            raise Stopped
        return bool(votes["busy"])

    def compute(rows: np.ndarray) -> Generator[tuple[int, Result | Reject], None, None]:
        next_vote = 0.0
        with contextlib.closing(work.compute(rows)) as results:
            for result in results:
                yield result
                if time.monotonic() > next_vote:
                    is_any_rank_busy(True)
                    next_vote = time.monotonic() + _VOTE_SECONDS

    share = Share(group.rank, group.size)
    run_pass(replace(work, compute=compute), store, share, max_rejected_share=1)
    while is_any_rank_busy(False):
        pass
