"""Running a command under Hydra: its flags, its sweeps and its launchers."""

import argparse
import dataclasses
import logging
import os
import re
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from hydra import __version__ as hydra_version
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from w2v import api
from w2v.cli.help import help_text
from w2v.cli.quoting import is_multirun, quote_paths
from w2v.cli.sweeps import separate_output
from w2v.config.composer import CONFIGS, Composer, private_hydra
from w2v.config.mistakes import explained, known_keys
from w2v.data.source import SourceConfig
from w2v.errors import W2VError
from w2v.training.distributed.process_group import RankInfo
from w2v.training.distributed.signals import INTERRUPTED, Interrupted
from w2v.utils.process import own_process
from w2v.utils.settings import as_typed

logger = logging.getLogger(__name__)


def run_command(command: str, arguments: list[str]) -> None:
    if command == "extract":  # as an exception, so that an open Kaldi archive is finished, not lost
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    parser = _hydras_flags(command)
    flags, unknown = parser.parse_known_intermixed_args(quote_paths(arguments))

    with private_hydra():
        composer = Composer(command, flags.config_dir, Path(flags.config_path or CONFIGS))
        if unknown:
            raise _not_a_flag(unknown[0], composer)
        hydra = Hydra("w2v", composer)
        GlobalHydra.set_instance(GlobalHydra.__new__(GlobalHydra))  # for Hydra's own plug-ins
        GlobalHydra.instance().hydra = hydra
        name = flags.config_name or command
        overrides = flags.overrides
        with explained(composer):
            if flags.help:
                print(
                    help_text(composer, composer.load_configuration(name, overrides, RunMode.RUN))
                )
            elif flags.hydra_help:
                hydra.hydra_help(name, parser, flags)
            elif flags.cfg:
                hydra.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
            elif flags.info:
                hydra.show_info(flags.info, name, overrides)
            elif flags.shell_completion:
                hydra.shell_completion(name, overrides)
            else:
                _run_jobs(hydra, composer, name, overrides, flags.multirun)


def _hydras_flags(command: str) -> argparse.ArgumentParser:
    """Hydra 1.3's own parser has a help text that argparse refuses from Python 3.14 on."""
    parser = argparse.ArgumentParser(f"w2v {command}", add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help="settings, as key=value")
    add("--help", "-h", action="store_true", help="show the command's settings")
    add("--hydra-help", action="store_true", help="show these flags")
    add("--version", action="version", version=f"Hydra {hydra_version}")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="print the settings, and do not run")
    add("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    add("--package", "-p", help="with --cfg, the group to print")
    add("--run", "-r", action="store_true", help="run one job")
    add("--multirun", "-m", action="store_true", help="run a sweep")
    add("--shell-completion", "-sc", action="store_true", help="install or remove completion")
    add("--config-path", "-cp", help="a folder that replaces w2v's presets")
    add("--config-name", "-cn", help="the primary YAML file")
    add("--config-dir", "-cd", help="a folder of your own presets")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("--info", "-i", const="all", nargs="?", choices=topics, help="describe Hydra's state")
    return parser


def _not_a_flag(flag: str, composer: Composer) -> W2VError:
    name, _, value = flag.lstrip("-").partition("=")
    key = name.replace("-", "_")
    meant = [known for known in known_keys(composer) if key in (known, known.rpartition(".")[2])]
    example = f"{min(meant, key=len, default=key)}={value or 'VALUE'}"
    return W2VError(
        f"{flag} is not a flag. Settings are written key=value, as in {example}; "
        f"`w2v {composer.command} --help` lists them."
    )


def _run_jobs(
    hydra: Hydra, composer: Composer, name: str, overrides: list[str], multirun: bool
) -> None:
    failures: list[W2VError] = []
    launcher = os.getpid()

    def job(config: DictConfig) -> None:
        try:
            with own_process(), explained(composer):  # a launcher may have started a new process
                composed = composer.composed(config, HydraConfig.get())
                separate_output(composer.command, composed, config, HydraConfig.get(), overrides)
                _suggest_next(composer.command, api.COMMANDS[composer.command](composed))
        except Interrupted:
            sys.exit(INTERRUPTED)
        except W2VError as error:
            if os.getpid() != launcher:  # a cluster launcher's job must be seen to fail
                raise
            failures.append(error)  # and the rest of a sweep still runs

    if multirun or is_multirun(overrides) or composer.asks_for_sweep(overrides):
        hydra.multirun(name, job, [*overrides, "hydra.mode=MULTIRUN"])
    else:
        hydra.run(name, job, overrides)
    if len(failures) > 1:
        raise W2VError(f"{len(failures)} jobs failed: " + " ".join(map(str, failures)))
    if failures:
        raise failures[0]


def _suggest_next(command: str, run: Any) -> None:
    if not isinstance(run, api.Run) or RankInfo.current().rank:
        return
    config = run.config
    folder = shlex.quote(config.run_dir)
    data = shlex.quote(as_typed(config.data))
    lines = [f"report run_dir={folder}"]
    names = {field.name for field in dataclasses.fields(SourceConfig)}
    given = HydraConfig.get().overrides.task
    reading = "".join(f" {shlex.quote(o)}" for o in given if re.split("[.=]", o)[0] in names)
    if command == "finetune":
        if config.valid:
            scored = shlex.quote(config.valid[0]) + reading
        else:  # its own data would flatter it
            scored = data if data == "demo" else "NEW_AUDIO"
        lines.insert(0, f"transcribe checkpoint={folder} data={scored}")
    else:
        lines.append(f"extract checkpoint={folder} data={data}{reading} out=features")
        lines.append(
            f"finetune checkpoint={folder} data={data if data == 'demo' else 'TRANSCRIBED'}"
        )
    if config.plugins:
        plugins = shlex.quote(f"plugins=[{','.join(config.plugins)}]")
        lines = [f"{line} {plugins}" for line in lines]
    if command == "train" and config.data == ["demo"]:
        lines += ["check data=YOUR_AUDIO", "train data=YOUR_AUDIO"]
    logger.info("Next:" + "".join(f"\n  w2v {line}" for line in lines))
