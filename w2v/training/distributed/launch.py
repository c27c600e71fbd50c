"""Starting a run's ranks, and ending all of them, with one clear report, when one fails."""

import contextlib
import faulthandler
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NoReturn

import torch

from w2v.data.manifests import locate
from w2v.data.workers import available_cores, watch_parent
from w2v.errors import AlreadyReported, W2VError, require
from w2v.training.config import TrainConfig
from w2v.training.distributed.process_group import PeerLost, ProcessGroup, RankInfo
from w2v.training.distributed.signals import INTERRUPTED, on_stop_signals
from w2v.training.distributed.watchdog import Watchdog
from w2v.training.trainer import ExtraValidation, run_training
from w2v.utils.log import console_log, muted

logger = logging.getLogger(__name__)

_COMPILE_SECONDS = 3000.0  # a compilation shows no progress, and may come at any update
_GRACE_SECONDS = 5.0  # for the other ranks to report, once one has failed


def train(config: TrainConfig, extra_validation: ExtraValidation | None = None) -> bool:
    """Start or resume a run. True when it is finished; False when a signal stopped it, saved."""
    for source in [*config.data, *(config.valid or [])]:
        locate(source)  # a mistyped path should not leave a run folder behind
    info, devices = RankInfo.from_environment(), config.trainer.devices
    if info:
        require(
            devices in (1, info.local_size, info.size),
            f"trainer.devices={devices} disagrees with the {info.local_size} ranks that torchrun "
            "started on this machine. Leave it out.",
        )
        if "TORCHELASTIC_RUN_ID" in os.environ:
            watch_parent(os.getppid(), lambda: os._exit(1))
    elif devices > 1:
        return _supervise(config, extra_validation)
    return _run_rank(config, info or RankInfo(), extra_validation)


def _run_rank(
    config: TrainConfig, info: RankInfo, extra_validation: ExtraValidation | None
) -> bool:
    with contextlib.suppress(Exception):  # a notebook's stderr is no real file
        faulthandler.enable()
    compiling = _COMPILE_SECONDS if config.trainer.compile else 0.0
    watchdog = Watchdog(config.trainer.stall_seconds + compiling)
    group = ProcessGroup(info, watchdog)

    def fail(report: str) -> NoReturn:
        if group.report_failure(report):
            logger.error(report.rstrip())
        os._exit(1)  # a normal exit would wait on whatever is stuck

    with contextlib.nullcontext() if group.is_main else muted(), watchdog.watching(info.rank, fail):
        try:
            group.connect()
            finished = run_training(config, group, extra_validation)
            group.close()
            return finished
        except PeerLost as error:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun's would cut the report off
            fail(_blame(group, error))
        except W2VError as error:
            if info.size > 1:
                fail(f"error: {error}")
            logger.debug(f"error: {error}")
            raise
        except Exception as error:
            report = f"{watchdog.describe(info.rank, 'failed')}\n{traceback.format_exc()}"
            if info.size > 1:
                fail(report)
            logger.error(report.rstrip())
            raise AlreadyReported("The run failed.") from error


def _blame(group: ProcessGroup, error: PeerLost) -> str:
    answer = group.roll_call()
    if isinstance(answer, str):
        return answer
    lines = [group.watchdog.describe(rank, "died or froze") for rank in answer[:8]]
    lines = lines or [group.watchdog.describe(group.rank, "lost contact with the others")]
    return "\n".join([*lines, f"Run the same command to resume. Rank {group.rank} saw: {error}"])


def _supervise(config: TrainConfig, extra_validation: ExtraValidation | None) -> bool:
    size = config.trainer.devices
    with tempfile.TemporaryDirectory(prefix="w2v-") as folder:
        infos = [RankInfo(r, size, r, size, str(Path(folder, "store"))) for r in range(size)]
        spawn = multiprocessing.get_context("spawn")
        ranks = [
            spawn.Process(target=_local_rank, args=(config, info, extra_validation, os.getpid()))
            for info in infos
        ]

        def forward(number: int) -> None:
            for rank in ranks:
                if rank.pid and rank.exitcode is None:
                    rank.terminate()

        try:
            for rank in ranks:
                rank.start()
            with on_stop_signals(forward):
                codes = _wait(ranks)
        finally:
            for rank in ranks:
                if rank.pid:
                    rank.kill()
                    rank.join()
    # A stop signal before training starts finds nothing to save, and ends a rank at once.
    if set(codes) <= {0, INTERRUPTED, -signal.SIGTERM}:
        return set(codes) == {0}
    for number, code in enumerate(codes):
        if code is not None and code < 0:
            hint = ", as the kernel does when memory runs out" if code == -signal.SIGKILL else ""
            print(
                f"Rank {number} was ended by {signal.Signals(-code).name}{hint}.", file=sys.stderr
            )
    raise AlreadyReported("A rank failed.")


def _wait(ranks: list) -> list[int | None]:
    """Exit codes, once all have ended or the grace period after the first failure has passed."""
    deadline = float("inf")
    while (running := [r for r in ranks if r.exitcode is None]) and time.monotonic() < deadline:
        multiprocessing.connection.wait([rank.sentinel for rank in running], timeout=0.2)
        if any(rank.exitcode not in (None, 0, INTERRUPTED) for rank in ranks):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return [rank.exitcode for rank in ranks]


def _local_rank(
    config: TrainConfig, info: RankInfo, extra_validation: ExtraValidation | None, parent: int
) -> None:
    watch_parent(parent, lambda: os._exit(1))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until training starts, the parent answers it
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, available_cores() // info.size))
    with console_log(always=True):
        sys.exit(0 if _run_rank(config, info, extra_validation) else INTERRUPTED)
