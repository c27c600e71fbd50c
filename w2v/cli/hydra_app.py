"""Running a command under Hydra: its flags, its sweeps and its launchers."""

import argparse
import itertools
import logging
import os
import shlex
import signal
import socket
import sys

from hydra import __version__ as hydra_version
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from w2v import api
from w2v.cli.help import help_text
from w2v.cli.sweeps import check_sweep, job_title, separate_output
from w2v.commands import COMMANDS
from w2v.commands.train import Run
from w2v.config.composer import Composer, private_hydra
from w2v.config.mistakes import explained
from w2v.data.sources.archives import is_cuts_name, is_shard_name
from w2v.errors import W2VError, require
from w2v.training.distributed.signals import INTERRUPTED, Interrupted
from w2v.utils.process import RankInfo, own_process
from w2v.utils.settings import as_typed

logger = logging.getLogger(__name__)


def run_command(command: str, arguments: list[str]) -> None:
    if command == "extract":  # as an exception, so that an open Kaldi archive is finished, not lost
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    parser = _hydras_flags(command)
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    require(
        flags.own_config is None,
        "w2v keeps its own primary config. Give your settings as experiment=FILE.yaml, and a "
        "folder of your own presets with --config-dir.",
    )
    _refuse_expanded_braces(flags.overrides)
    sweeps = flags.multirun or "hydra.mode=MULTIRUN" in flags.overrides
    settings = COMMANDS[command].load().Config

    with private_hydra():
        composer = Composer(command, settings, flags.config_dir)
        if unknown:
            raise _not_a_flag(unknown[0], composer)
        hydra = Hydra("w2v", composer)
        GlobalHydra.set_instance(GlobalHydra.__new__(GlobalHydra))  # for Hydra's own plug-ins
        GlobalHydra.instance().hydra = hydra
        with explained(composer):
            overrides = composer.overrides_from_shell(flags.overrides, sweeps)
            if flags.help or flags.help_all:
                config = composer.load_configuration(command, overrides, RunMode.RUN)
                print(help_text(composer, config, flags.help_all))
            elif flags.hydra_help:
                hydra.hydra_help(command, parser, flags)
            elif flags.cfg:
                hydra.show_cfg(command, overrides, flags.cfg, flags.package, flags.resolve)
            elif flags.info:
                hydra.show_info(flags.info, command, overrides)
            else:
                sweeps = sweeps or composer.asks_for_sweep(overrides)
                _run_jobs(hydra, composer, overrides, sweeps)


def _hydras_flags(command: str) -> argparse.ArgumentParser:
    """Hydra 1.3's own parser has a help text that argparse refuses from Python 3.14 on."""
    parser = argparse.ArgumentParser(f"w2v {command}", add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="settings, as key=value")
    add("--help", "-h", action="store_true", help="show the common settings")
    add("--help-all", action="store_true", help="show every setting and preset")
    add("--hydra-help", action="store_true", help="show these flags")
    add("--version", action="version", version=f"Hydra {hydra_version}")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="print the settings, and do not run")
    add("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    add("--package", "-p", help="with --cfg, the group to print")
    add("--run", "-r", action="store_true", help="run one job")
    add("--multirun", "-m", action="store_true", help="run a sweep")
    add("--config-dir", "-cd", help="a folder of your own presets")
    add("--config-name", "-cn", "--config-path", "-cp", dest="own_config", help=argparse.SUPPRESS)
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("--info", "-i", const="all", nargs="?", choices=topics, help="describe Hydra's state")
    return parser


def _refuse_expanded_braces(words: list[str]) -> None:
    """A shell makes data=a{0..9}.tar ten settings, of which Hydra would keep only the last."""
    for pair in itertools.pairwise(words):
        keys, _, paths = zip(*(word.partition("=") for word in pair), strict=True)
        are_shards = all(is_shard_name(p) or is_cuts_name(os.path.basename(p)) for p in paths)
        require(
            not (keys[0] == keys[1] and are_shards and paths[0] != paths[1]),
            f"{keys[0]}= is given for one shard after another, as when a shell expands braces. "
            f"Quote the range: '{keys[0]}=shard-{{000..127}}.tar'.",
        )


def _not_a_flag(flag: str, composer: Composer) -> W2VError:
    name, _, value = flag.lstrip("-").partition("=")
    key = name.replace("-", "_")
    meant = [known for known in composer.declared() if key in (known, known.rpartition(".")[2])]
    example = f"{min(meant, key=len, default=key)}={value or 'VALUE'}"
    return W2VError(
        f"{flag} is not a flag. Settings are written key=value, as in {example}; "
        f"`w2v {composer.command} --help-all` lists them."
    )


def _run_jobs(hydra: Hydra, composer: Composer, overrides: list[str], sweeps: bool) -> None:
    sweep_words = [*overrides, "hydra.mode=MULTIRUN"]
    swept = check_sweep(composer, sweep_words) if sweeps else []
    failures: list[W2VError] = []
    launcher = (socket.gethostname(), os.getpid())

    def job(_config: DictConfig) -> None:
        """Hydra has called `composer.load_configuration`, which kept more than Hydra's config."""
        title = job_title(HydraConfig.get(), swept) if sweeps else ""
        try:
            with own_process(), explained(composer):  # a launcher may have started a new process
                if title and composer.is_run:
                    logger.info(title)
                resolved = composer.for_job(HydraConfig.get())
                separate_output(composer, resolved, HydraConfig.get(), swept)
                result = api.run(composer.command, resolved, in_sweep=sweeps)
                if isinstance(result, Run) and not RankInfo.current().rank:
                    _suggest_next(result, composer.finetunes, sweeps)
        except Interrupted:
            sys.exit(INTERRUPTED)
        except W2VError as error:
            failure = W2VError(f"{title}: {error}") if title else error
            if (socket.gethostname(), os.getpid()) != launcher:
                raise failure from None  # a cluster launcher's job must be seen to fail
            failures.append(failure)  # and the rest of a sweep still runs

    if sweeps:
        hydra.multirun(composer.command, job, sweep_words)
    else:
        hydra.run(composer.command, job, overrides)
    if len(failures) > 1:
        raise W2VError(f"{len(failures)} jobs failed: " + " ".join(map(str, failures)))
    if failures:
        raise failures[0]


def _suggest_next(run: Run, is_recogniser: bool, in_sweep: bool) -> None:
    config = run.config
    checkpoint = f"checkpoint={config.run_dir}"
    is_demo = config.data == ["demo"]
    if is_recogniser:  # its training data would flatter it
        audio = ["data=demo" if is_demo else "data=NEW_AUDIO"]
        if config.valid:
            audio = [f"data={config.valid[0]}", *config.as_overrides()]
        command = "classify" if config.task.name == "classify" else "transcribe"
        commands = [[command, checkpoint, *audio]]
    else:
        audio = [f"data={as_typed(config.data)}", *config.as_overrides()]
        transcribed = "data=demo" if is_demo else "data=TRANSCRIBED"
        commands = [
            ["evaluate", checkpoint, transcribed],
            ["extract", checkpoint, *audio, "out=features"],
            ["finetune", checkpoint, transcribed],
        ]
    commands.append(["report", f"run_dir={run.path.parent if in_sweep else config.run_dir}"])
    plugins = [f"plugins=[{','.join(config.plugins)}]"] if config.plugins else []
    lines = [shlex.join(words + plugins) for words in commands]
    if is_demo and not is_recogniser:
        lines.append("train data=YOUR_AUDIO")
    logger.info("Next:" + "".join(f"\n  w2v {line}" for line in lines))
