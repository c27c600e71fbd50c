"""`w2v export`: a checkpoint in another tool's format."""

import logging
from dataclasses import dataclass
from pathlib import Path

from w2v.checkpoints import open_checkpoint
from w2v.checkpoints.convert.fairseq import export_fairseq
from w2v.checkpoints.convert.hugging_face_export import export_hf
from w2v.checkpoints.convert.onnx import export_onnx, weights_file
from w2v.checkpoints.pretrained import Pretrained
from w2v.errors import W2VError, require
from w2v.models.recogniser import Recogniser
from w2v.tasks.asr.recognition import task_of
from w2v.utils.files import beside
from w2v.utils.locks import locked
from w2v.utils.outputs import TORCH_EXTENSIONS, Output, guard, replacing
from w2v.utils.settings import (
    CHECKPOINT_HELP,
    CommandConfig,
    check_choice,
    paths_of,
    require_given,
    setting,
)

logger = logging.getLogger(__name__)


@dataclass
class Config(CommandConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True, role="checkpoint")
    format: str | None = setting(None, "fairseq, hf, onnx, or fst for LF-MMI's graph", common=True)
    out: str | None = setting(None, "a file; for hf and fst, a folder", common=True, role="output")
    precision: str = setting("fp32", "fp32, or for onnx int8", common=True)

    def __post_init__(self) -> None:
        if not self.format and str(self.out).lower().endswith(".onnx"):
            self.format = "onnx"
        require_given(self, "w2v export checkpoint=RUN format=fairseq|hf|onnx|fst out=PATH")
        check_choice("", self, "format", ("fairseq", "hf", "onnx", "fst"))
        check_choice("", self, "precision", ("fp32", "int8"))
        require(
            self.precision == "fp32" or self.format == "onnx",
            f"format={self.format} stores only fp32 weights. For precision=int8, use format=onnx.",
        )

    def output(self) -> Output:
        out = Path(str(self.out)).expanduser()
        if self.format == "hf":  # the folder must be new, so it replaces no file
            output = Output(out, "a Hugging Face folder", files=[])
        elif self.format == "fst":
            output = Output(out, "a folder with den.fst", files=_graph_files(out))
        elif self.format == "onnx":
            output = Output(out, "an ONNX model", [".onnx"])
        else:
            output = Output(out, "a fairseq checkpoint", TORCH_EXTENSIONS)
        output.overwrite = self.overwrite
        return output


def run(config: Config) -> None:
    source = open_checkpoint(str(config.checkpoint))
    output = config.output()
    with guard(output, [*source.files, *paths_of(config, "input")]):
        logger.info(f"Converting {config.checkpoint} to format={config.format}.")
        _export(source.load(), output.path, config)


def _export(pretrained: Pretrained, out: Path, config: Config) -> None:
    if config.format == "hf":
        with locked(beside(out.absolute(), "lock"), out):
            kind = export_hf(pretrained, out)
        logger.info(f"Wrote {out}, for transformers' {kind}.")
        if not kind.endswith("ForPreTraining"):
            _name_dropped_heads(pretrained)
    elif config.format == "fst":
        _export_graph(pretrained, out, config.overwrite)
    elif config.format == "onnx":
        _export_onnx(pretrained, out, config.precision == "int8", config.overwrite)
    else:
        export_fairseq(pretrained, out)
        if pretrained.task.get("name") != "wav2vec":
            _name_dropped_heads(pretrained)
        logger.info(f"Wrote {out}.")


def _name_dropped_heads(pretrained: Pretrained) -> None:
    kept = dict(pretrained.recogniser.named_children()) if pretrained.recogniser else {}
    heads = {name.partition(".")[0] for name, weight in pretrained.heads.items() if weight.ndim > 1}
    if dropped := sorted(heads - kept.keys() - {"twin"}):  # that one serves validation alone
        logger.warning(
            f"The export lacks these heads of task={pretrained.task.get('name')}: "
            f"{', '.join(dropped)}. Features do not need them. To export a head of your own, make "
            "it the readout of a w2v.DownstreamTask."
        )


def _export_graph(pretrained: Pretrained, out: Path, overwrite: bool) -> None:
    recogniser = pretrained.recogniser
    if not isinstance(recogniser, Recogniser):
        raise W2VError("format=fst writes the denominator graph of a task=lfmmi run. Give one.")
    with locked(beside(out / "den.fst", "lock"), out), replacing(_graph_files(out), overwrite):
        task_of(recogniser).export_graph(recogniser.vocabulary, out)
    logger.info(f"Wrote den.fst and pdfs.txt, which names its labels, to {out}.")


def _export_onnx(pretrained: Pretrained, out: Path, int8: bool, overwrite: bool) -> None:
    require(not pretrained.head_problem, str(pretrained.head_problem))
    with replacing([weights_file(out)], overwrite) as written:
        steps = "Tracing it, and checking the graph with onnxruntime"
        logger.info(f"{steps}{', then rounding it to int8' * int8}. A large model takes minutes.")
        error = export_onnx(pretrained.recogniser or pretrained.model, out, int8)
    logger.info(f"Wrote {out}. In fp32, onnxruntime agrees with the model to {error:.0e}.")
    _name_dropped_heads(pretrained)
    if int8:
        logger.info("int8 changes some outputs, so check its error rate on your dev set.")
    if written:
        logger.info(f"Its weights are in {weights_file(out)}. Keep the two together.")


def _graph_files(out: Path) -> list[Path]:
    return [out / "den.fst", out / "pdfs.txt"]
