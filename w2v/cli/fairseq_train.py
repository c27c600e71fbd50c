"""w2v fairseq-train"""

import logging
import shlex

import torch

from w2v.cli import train
from w2v.cli.fairseq_flags import parser, translate

logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    flags = vars(parser().parse_intermixed_args(arguments))
    dry_run = flags.pop("dry_run", False)
    overrides, notes = translate(flags, gpus=torch.cuda.device_count())
    logger.info(
        "The same run in w2v:\n\n  w2v train " + " \\\n    ".join(map(shlex.quote, overrides))
    )
    logger.info("\nWhat will differ:\n" + "".join(f"  - {note}\n" for note in notes))
    if not dry_run:
        train.main(overrides)
