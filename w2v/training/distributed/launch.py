"""Starting a run's ranks, and ending all of them, with one clear report, when one fails."""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch

from w2v.data.workers import available_cores, watch_parent
from w2v.errors import AlreadyReported, W2VError, require
from w2v.registry import MODELS, TASKS, load_plugins, outside_registrations
from w2v.training.config import TrainConfig
from w2v.training.distributed.process_group import PeerLost, ProcessGroup
from w2v.training.distributed.signals import INTERRUPTED, on_stop_signals, raising_elsewhere
from w2v.training.distributed.watchdog import Watchdog
from w2v.utils.log import console_log, muted
from w2v.utils.process import RankInfo, own_process, owns_process, tuned_environment

logger = logging.getLogger(__name__)

# What each rank runs; in training, `recipes.set_up.Job.__call__`. It returns True when it is
# finished, and False when a signal stopped it.
RankWork = Callable[[ProcessGroup], bool]
_COMPILE_SECONDS = 3000.0  # a compilation shows no progress, and may come at any update
_GRACE_SECONDS = 5.0  # for the other ranks to report, once one has failed
# Each rank is a new interpreter, because multiprocessing would run the caller's script again.
# Until training starts, the parent answers Ctrl-C.
_RANK_PROGRAM = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    f"from {__name__} import local_rank; local_rank()"
)


def launch(job: RankWork, config: TrainConfig) -> bool:
    """Run the job on every rank: here, in new local processes, or where torchrun put us."""
    info = RankInfo.from_environment()
    devices = config.trainer.devices
    if not info and devices > 1:
        return _supervise(job, config)
    if info:
        require(
            devices in (1, info.local_size, info.size),
            f"trainer.devices={devices} disagrees with the {info.local_size} ranks that torchrun "
            "started on this machine. Leave it out.",
        )
        if "TORCHELASTIC_RUN_ID" in os.environ:
            watch_parent(os.getppid(), lambda: os._exit(1))
    return _run_rank(job, info or RankInfo(), _stall_seconds(config))


def _stall_seconds(config: TrainConfig) -> float:
    return config.trainer.stall_seconds + (_COMPILE_SECONDS if config.trainer.compile else 0.0)


def _run_rank(job: RankWork, info: RankInfo, stall_seconds: float) -> bool:
    watchdog = Watchdog(stall_seconds)
    group = ProcessGroup(info, watchdog)

    def fail(report: str) -> NoReturn:
        if group.report_failure(report):
            logger.error(report.rstrip())
            if info.meeting_file:
                Path(info.meeting_file).with_name("report").write_text(report, "utf-8", "replace")
        os._exit(1)  # a normal exit would wait on whatever is stuck

    with contextlib.ExitStack() as stack:
        stack.enter_context(console_log())  # the scope of the run's own log file
        if not group.is_main:
            stack.enter_context(muted())
        # A lone rank in someone's notebook must not take the notebook with it.
        may_exit = owns_process() or info.size > 1
        on_stall = fail if may_exit else stack.enter_context(raising_elsewhere())
        stack.enter_context(watchdog.watching(info.rank, on_stall))
        try:
            group.connect()
            finished = job(group)
            group.close()
            return finished
        except PeerLost as error:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or torchrun would cut the report off
            fail(_blame(group, error))
        except W2VError as error:
            if info.size > 1:
                fail(f"error: {error}")
            logger.debug(f"error: {error}")  # for the run's log; the caller shows it
            raise
        except Exception as error:
            report = f"{watchdog.describe(info.rank, 'failed')}\n{traceback.format_exc()}"
            if info.size > 1:
                fail(report)
            if not may_exit:
                logger.debug(report.rstrip())
                raise
            logger.error(report.rstrip())
            raise AlreadyReported(report) from error


def _blame(group: ProcessGroup, error: PeerLost) -> str:
    answer = group.roll_call()
    if isinstance(answer, str):
        return answer
    lines = [group.watchdog.describe(rank, "died or froze") for rank in answer[:8]]
    lines = lines or [group.watchdog.describe(group.rank, "lost contact with the others")]
    return "\n".join([*lines, f"Run the same command to resume. Rank {group.rank} saw: {error}"])


def _supervise(job: RankWork, config: TrainConfig) -> bool:
    size = config.trainer.devices
    environment = os.environ | tuned_environment()
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    ranks: list[subprocess.Popen[bytes]] = []

    def forward() -> None:
        for rank in ranks:
            rank.terminate()

    with tempfile.TemporaryDirectory(prefix="w2v-") as folder:
        _write_job(Path(folder, "job"), job, config)
        try:
            for number in range(size):
                arguments = [folder, str(number), str(size), str(os.getpid())]
                command = [sys.executable, "-c", _RANK_PROGRAM, *arguments]
                ranks.append(subprocess.Popen(command, env=environment))
            with on_stop_signals(forward):
                codes = _wait(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        report = Path(folder, "report")
        cause = report.read_text("utf-8") if report.exists() else "A rank failed."

    # A stop signal before training starts finds nothing to save, and ends a rank at once.
    if set(codes) <= {0, INTERRUPTED, -signal.SIGTERM}:
        return set(codes) == {0}
    for number, code in enumerate(codes):
        if code is not None and code < 0:
            hint = ", as the kernel does when memory runs out" if code == -signal.SIGKILL else ""
            logger.error(f"Rank {number} was ended by {signal.Signals(-code).name}{hint}.")
    raise AlreadyReported(cause.removeprefix("error: "))


def _write_job(path: Path, job: RankWork, config: TrainConfig) -> None:
    with path.open("wb") as file:
        pickle.dump((config.plugins, _stall_seconds(config)), file)
        if registered := outside_registrations():
            # It can send the classes of a notebook or a script. Other runs do without the import.
            import cloudpickle

            cloudpickle.dump((registered, job), file)
        else:
            pickle.dump(([], job), file)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Exit codes, once all have ended or the grace period after the first failure has passed."""
    deadline = float("inf")
    while None in (codes := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if set(codes) - {None, 0, INTERRUPTED}:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.05)
    return codes


def local_rank() -> NoReturn:
    """The program of a rank that `_supervise` started."""
    folder = Path(sys.argv[1])
    rank, size, parent = map(int, sys.argv[2:])
    watch_parent(parent, lambda: os._exit(1))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, available_cores() // size))
    with own_process():
        with (folder / "job").open("rb") as file:  # written by our own parent
            plugins, stall_seconds = pickle.load(file)
            load_plugins(plugins)
            registered, job = pickle.load(file)
        for kind, registration in registered:
            {"task": TASKS, "model": MODELS}[kind][registration.name] = registration
        info = RankInfo(rank, size, rank, size, str(folder / "store"))
        sys.exit(0 if _run_rank(job, info, stall_seconds) else INTERRUPTED)
