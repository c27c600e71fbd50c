"""`w2v evaluate`: its table, its JSON, and a picture of the scores by layer."""

import contextlib
import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path

from w2v.checkpoints import open_checkpoint
from w2v.errors import require
from w2v.evaluation.picture import PICTURES, check_picture, draw_by_layer
from w2v.evaluation.scores import SCORES, EvaluationConfig, LabelledSet, Scores, beats, best_layer
from w2v.inference.featurizer import InferenceConfig
from w2v.ops.backend import tuned_for
from w2v.utils.files import write_text
from w2v.utils.log import results_on_stdout
from w2v.utils.outputs import Output, guard
from w2v.utils.settings import CHECKPOINT_HELP, paths_of, setting

logger = logging.getLogger(__name__)


@dataclass
class Config(InferenceConfig, EvaluationConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True, role="checkpoint")
    out: str | None = setting(None, "a JSON file for the scores", common=True, role="output")
    plot: str | None = setting(None, "a picture of the scores by layer", common=True, role="output")
    baselines: bool = setting(True, "also score log-mel and random weights, in as much time again")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.checkpoint and self.data,
            "Say what to score: w2v evaluate checkpoint=RUN data=AUDIO.",
        )
        check_picture(self.plot)


def run(config: Config) -> None:
    checkpoint = open_checkpoint(str(config.checkpoint))
    labelled = LabelledSet(config, config)
    lists = [str(file) for source in labelled.sources for file in source.files]
    inputs: list[str | Path] = [*paths_of(config, "input"), *checkpoint.files, *lists]
    kinds = {"out": ("JSON", [".json"]), "plot": ("a picture", list(PICTURES))}
    paths = {key: Path(name).expanduser() for key in kinds if (name := getattr(config, key))}
    with contextlib.ExitStack() as guards, results_on_stdout():
        for key, path in paths.items():
            output = Output(path, *kinds[key], key=key, overwrite=config.overwrite)
            guards.enter_context(guard(output, inputs))(labelled.index.audio_files())
        device = config.pick_device()
        model = checkpoint.load().model.to(device)
        with tuned_for(device):
            layers = labelled.score(model)
            baselines = labelled.baselines(model) if config.baselines else {}
        _print(labelled, layers, baselines)
        if "out" in paths:
            write_text(paths["out"], _as_json(layers | baselines))
        if "plot" in paths:
            draw_by_layer(_panels(labelled, layers | baselines), layers, paths["plot"])
        for path in paths.values():
            logger.info(f"Wrote {path}.")


def _print(labelled: LabelledSet, layers: dict[str, Scores], baselines: dict[str, Scores]) -> None:
    names = labelled.names
    best = {name: best_layer(layers, name) for name in names if name != "rank" and len(layers) > 1}
    table = {
        "": [f"{SCORES[name].title} " for name in names],
        "better is": ["lower " if SCORES[name].lower_is_better else "higher " for name in names],
    }
    for row, scores in (layers | baselines).items():
        marks = {name: "*" if best.get(name) == row else " " for name in names}
        table[row] = [f"{scores[name]:.{SCORES[name].digits}f}{marks[name]}" for name in names]
    width = max(map(len, table))
    for row, cells in table.items():
        logger.info((row.ljust(width) + "".join(cell.rjust(13) for cell in cells)).rstrip())
    if labelled.config.phones:
        across, within = (labelled.amounts[name] for name in ("abx_across", "abx_within"))
        logger.info(f"ABX has {across:,} cells across speakers, and {within:,} within.")
    if names == ["rank"]:
        logger.info(
            "Rank cannot say which layer is best, or whether any is useful. For that, "
            "give data= with transcripts, or words= or phones=."
        )
    else:
        logger.info(conclusion(layers, baselines))
    for caution in labelled.cautions:
        logger.warning(caution)


def conclusion(layers: dict[str, Scores], baselines: dict[str, Scores]) -> str:
    """A score on which no layer beats the baselines is noise, and cannot choose among them."""
    best = {name: best_layer(layers, name) for name in layers[min(layers)] if name != "rank"}
    leads = []
    for name, layer in best.items():
        bars = [scores[name] for scores in baselines.values()]
        if beats(layers[layer][name], bars, SCORES[name].lower_is_better):
            leads.append(name)
    if not leads:
        return "No layer beats both baselines on any score."
    sentences = []
    if baselines:
        titles = ", ".join(SCORES[name].title for name in leads)
        sentences.append(f"It beats both baselines on {titles}.")
    if len(layers) > 1:
        sentences.append(f"The best layer is {best[leads[0]]}, by {SCORES[leads[0]].title}.")
    return " ".join(sentences)


def _as_json(rows: dict[str, Scores]) -> str:
    """JSON has no nan, which is the score of features that are not finite."""
    plain = {
        row: {name: None if math.isnan(value) else value for name, value in scores.items()}
        for row, scores in rows.items()
    }
    return json.dumps(plain, indent=2) + "\n"


def _panels(labelled: LabelledSet, rows: dict[str, Scores]) -> dict[str, Scores]:
    panels = {}
    for name in labelled.names:
        better = "lower" if SCORES[name].lower_is_better else "higher"
        doubt = "; too small a set" * (labelled.amounts[name] < SCORES[name].enough)
        title = f"{SCORES[name].title} ({better} is better{doubt})"
        panels[title] = {row: scores[name] for row, scores in rows.items()}
    return panels
