"""`w2v probe`: its table, its JSON, and a plot of accuracy by layer."""

import contextlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path

from w2v.checkpoints import open_checkpoint
from w2v.errors import require
from w2v.evaluation.picture import PICTURES, check_picture, draw_by_layer
from w2v.evaluation.probe import WEIGHTED, Probe, ProbeConfig
from w2v.evaluation.scores import BASELINES
from w2v.inference.extract import ALL
from w2v.ops.backend import tuned_for
from w2v.utils.devices import DEVICES, pick_device
from w2v.utils.files import write_text
from w2v.utils.log import results_on_stdout
from w2v.utils.outputs import Output, guard
from w2v.utils.settings import CHECKPOINT_HELP, CommandConfig, check_choice, paths_of, setting

logger = logging.getLogger(__name__)


@dataclass
class Config(CommandConfig, ProbeConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True, role="checkpoint")
    layer: str = setting("c", "the layer to probe, or all", common=True)
    device: str = setting("auto", "auto, cpu or cuda")
    out: str | None = setting(None, "a JSON file for the accuracies", role="output")
    plot: str | None = setting(
        None, "the picture for layer=all; null: out's name with .png, or probe.png", role="output"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.checkpoint, "Say what to probe: w2v probe checkpoint=RUN train=LIST test=LIST."
        )
        check_choice("", self, "device", DEVICES)
        require(self.layer == ALL or not self.plot, "plot= compares layers. Add layer=all.")
        check_picture(self.plot)

    def output(self) -> Output | None:
        if not self.out:
            return None
        return Output(
            Path(self.out).expanduser(), "JSON", [".json", ".jsonl"], overwrite=self.overwrite
        )

    def plot_output(self) -> Output | None:
        if self.layer != ALL:
            return None
        path = Path(self.plot) if self.plot else Path(self.out or "probe").with_suffix(".png")
        return Output(
            path.expanduser(), "a picture", PICTURES, key="plot", overwrite=self.overwrite
        )


def run(config: Config, in_sweep: bool = False) -> None:
    probe = Probe(config)
    checkpoint = open_checkpoint(str(config.checkpoint))
    inputs: list[str | Path] = [*paths_of(config, "input"), *checkpoint.files]
    lists = [str(file) for source in probe.sources() for file in source.files]
    with contextlib.ExitStack() as guards, results_on_stdout():
        for output in filter(None, (config.output(), config.plot_output())):
            add_inputs = guards.enter_context(guard(output, [*inputs, *lists]))
            add_inputs(path for index in probe.indexes.values() for path in index.audio_files())
        device = pick_device(config.device)
        with tuned_for(device):
            scores = probe.scores(checkpoint.load().model.to(device))
        _write_results(config, probe, scores, in_sweep)


def _write_results(config: Config, probe: Probe, scores: dict[str, float], in_sweep: bool) -> None:
    unit = "frames" if config.alignments else "utterances"
    split = "" if config.test else ", leaving out one speaker at a time"
    which = "by layer" if config.layer == ALL else f"layer {config.layer}"
    logger.info(f"\nAccuracy of a linear classifier on {unit}, {which}{split}:")
    for source, accuracy in scores.items():
        share = probe.layer_weights.get(source)
        weight = "" if share is None else f"   weight in the sum {share:.2f}"
        logger.info(f"  {source:15} {accuracy:6.1%}{weight}")
    if config.out:
        # A sweep's files are only numbered, so each says which job it is from.
        job = {"layer": config.layer, "checkpoint": config.checkpoint} if in_sweep else {}
        weights = {"weights": probe.layer_weights} if probe.layer_weights else {}
        write_text(Path(config.out).expanduser(), json.dumps(scores | weights | job) + "\n")
        logger.info(f"Wrote {config.out}.")
    if plot := config.plot_output():
        layers = [name for name in scores if name not in (WEIGHTED, *BASELINES)]
        in_per_cent = {name: 100 * accuracy for name, accuracy in scores.items()}
        draw_by_layer({f"Accuracy on {unit}, %": in_per_cent}, layers, plot.path)
        logger.info(f"Wrote {plot.path}.")
