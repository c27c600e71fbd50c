"""The `w2v` command."""

import gc
import importlib
import io
import os
import sys
import warnings
from importlib.metadata import version

from w2v.errors import AlreadyReported, W2VError, suggest
from w2v.utils.log import console_log, printable

COMMANDS = {
    "check": "audit a corpus and print the plan",
    "train": "pre-train, or resume a run",
    "finetune": "train a recogniser with CTC or LF-MMI, or resume a run",
    "transcribe": "turn audio into words, and score them",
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
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not choke on a file name
        sys.stdout.reconfigure(errors="backslashreplace")
    # Large CPU tensors then come as huge pages, which fault in far faster. torch reads this once.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Idle threads spin 100 times as long by default. With one core busy, that is 9 times slower.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    try:
        if command not in COMMANDS:
            raise W2VError(f"{command} is not a command. {suggest(command, COMMANDS)}")
        gc.disable()  # importing torch makes many objects and no garbage
        module = importlib.import_module(f"w2v.cli.{command.replace('-', '_')}")
        gc.freeze()
        gc.enable()
        with console_log(always=True):
            module.main(arguments)
    except AlreadyReported:
        sys.exit(1)
    except W2VError as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)


def _usage() -> str:
    commands = "".join(f"  {name:15}{purpose}\n" for name, purpose in COMMANDS.items())
    return (
        f"usage: w2v COMMAND [key=value ...]\n\n{commands}\n"
        "`w2v COMMAND --help` lists a command's settings. To begin: w2v train data=demo"
    )
