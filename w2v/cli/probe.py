"""w2v probe"""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from w2v.checkpoints.loading import load_pretrained
from w2v.cli.hydra_app import run_simple
from w2v.errors import require
from w2v.inference.probe import Probe, ProbeConfig
from w2v.utils.devices import DEVICES, pick_device
from w2v.utils.files import write_text
from w2v.utils.settings import check_choice

logger = logging.getLogger(__name__)


@dataclass
class ProbeCommand(ProbeConfig):
    checkpoint: str | None = None
    device: str = "auto"
    out: str | None = None  # a JSON file for the accuracies


def main(arguments: list[str]) -> None:
    run_simple("probe", ProbeCommand, arguments, _job)


def _job(config: ProbeCommand) -> None:
    require(config.checkpoint, "Say what to probe: w2v probe checkpoint=RUN train=LIST test=LIST.")
    check_choice("", config, "device", DEVICES)
    probe = Probe(config)
    scores = probe.scores(
        load_pretrained(str(config.checkpoint)).model.to(pick_device(config.device))
    )
    unit = "frames" if config.alignments else "utterances"
    split = "" if config.test else ", leaving out one speaker at a time"
    logger.info(f"\nAccuracy of a linear classifier on {unit}, layer {config.layer}{split}:")
    for source, accuracy in scores.items():
        logger.info(f"  {source:15} {accuracy:6.1%}")
    if config.out:
        write_text(Path(config.out).expanduser(), json.dumps(scores) + "\n")
