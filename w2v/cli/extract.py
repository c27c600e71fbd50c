"""w2v extract"""

import signal
import sys

from w2v.cli.hydra_app import run_simple
from w2v.inference.extract import ExtractConfig, extract


def main(arguments: list[str]) -> None:
    # As an exception, so that an open Kaldi archive is finished instead of lost.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run_simple("extract", ExtractConfig, arguments, extract)
