"""The `w2v` command."""

import gc
import os
import sys
from importlib.metadata import version

from w2v.errors import AlreadyReported, W2VError, suggest
from w2v.utils.log import printable
from w2v.utils.process import own_process

COMMANDS = {
    "check": "audit a corpus and print the plan",
    "doctor": "check this machine, and time a few updates of a run",
    "prepare": "convert a corpus to FLAC shards, and cut long recordings at pauses",
    "units": "label each frame by k-means, for HuBERT",
    "train": "pre-train, or resume a run",
    "finetune": "train a recogniser with CTC or LF-MMI, or resume a run",
    "transcribe": "turn audio into words or subtitles, and score them",
    "align": "give a known transcript's words their times, or cut it into segments",
    "report": "write a run's curves and verdict as one HTML page",
    "extract": "write features for a corpus",
    "probe": "fit a linear classifier on frozen features, beside two baselines",
    "export": "convert a checkpoint for fairseq, Hugging Face, ONNX or Kaldi",
    "fairseq-train": "train from a fairseq command line",
}


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"w2v {version('w2v')}" if command == "--version" else _usage())
        return
    try:
        if command not in COMMANDS:
            raise W2VError(f"{command} is not a command. {suggest(command, COMMANDS)}")
        with own_process():
            _run(command, arguments)
    except AlreadyReported:
        sys.exit(1)
    except W2VError as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        _drop_unwritten_output()


def _drop_unwritten_output() -> None:
    """Python would try again as it exits, and replace our message and status with its own."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(command: str, arguments: list[str]) -> None:
    # Imported only here, after the environment is set for torch. That makes no garbage to collect.
    gc.disable()
    from w2v.cli import fairseq_flags, hydra_app

    gc.freeze()
    gc.enable()
    if command != "fairseq-train":
        hydra_app.run_command(command, arguments)
    elif overrides := fairseq_flags.as_overrides(arguments):
        hydra_app.run_command("train", overrides)


def _usage() -> str:
    commands = "".join(f"  {name:15}{purpose}\n" for name, purpose in COMMANDS.items())
    return (
        f"usage: w2v COMMAND [key=value ...]\n\n{commands}\n"
        "`w2v COMMAND --help` lists a command's settings. To begin: w2v train data=demo"
    )
