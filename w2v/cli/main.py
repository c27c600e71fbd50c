"""The `w2v` command."""

import gc
import os
import sys
from importlib.metadata import version

from w2v import commands
from w2v.errors import AlreadyReported, W2VError, suggest
from w2v.utils.log import printable
from w2v.utils.process import own_process

COMMANDS = {name: command.purpose for name, command in commands.COMMANDS.items()}
COMMANDS["fairseq-train"] = "train from a fairseq command line"


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command == "help":
        command, *arguments = [*arguments[:1], "--help"]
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
    # torch is imported only now that its environment is set. The import makes no garbage, and is
    # faster without the collector.
    gc.disable()
    from w2v.cli import fairseq_flags, hydra_app

    gc.freeze()
    gc.enable()
    if command != "fairseq-train":
        hydra_app.run_command(command, arguments)
    elif overrides := fairseq_flags.as_overrides(arguments):
        hydra_app.run_command("train", overrides)


def _usage() -> str:
    lines = "".join(f"  {name:15}{purpose}\n" for name, purpose in COMMANDS.items())
    return (
        f"usage: w2v COMMAND [key=value ...]\n\n{lines}\n"
        "`w2v COMMAND --help` has a command's settings and an example.\n"
        "To try w2v on generated audio: w2v train data=demo"
    )
