"""`w2v export`: a checkpoint in another tool's format."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from w2v.checkpoints.convert.fairseq import export_fairseq
from w2v.checkpoints.convert.hugging_face import export_hf
from w2v.checkpoints.convert.onnx import export_onnx, weights_file
from w2v.checkpoints.loading import load_pretrained
from w2v.errors import require
from w2v.tasks.asr.finetuning import FinetuningTask, task_of
from w2v.utils.files import beside
from w2v.utils.locks import locked
from w2v.utils.outputs import TORCH_EXTENSIONS, Output
from w2v.utils.settings import CHECKPOINT_HELP, CommandConfig, check_choice, setting

logger = logging.getLogger(__name__)


@dataclass
class ExportConfig(CommandConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True, role="checkpoint")
    format: str | None = setting(None, "fairseq, hf, onnx, or fst for LF-MMI's graph", common=True)
    out: str | None = setting(None, "a file; for hf and fst, a folder", common=True, role="output")
    precision: str = setting("fp32", "fp32, or for onnx int8", common=True)

    def __post_init__(self) -> None:
        if not self.format and str(self.out).lower().endswith(".onnx"):
            self.format = "onnx"
        require(
            self.checkpoint and self.format and self.out,
            "Say what to do: w2v export checkpoint=RUN format=fairseq|hf|onnx|fst out=PATH.",
        )
        check_choice("", self, "format", ("fairseq", "hf", "onnx", "fst"))
        check_choice("", self, "precision", ("fp32", "int8"))
        require(
            self.precision == "fp32" or self.format == "onnx",
            f"format={self.format} stores only fp32 weights. For precision=int8, use format=onnx.",
        )

    def output(self) -> Output:
        out = Path(str(self.out)).expanduser()
        if self.format == "hf":  # which must be new
            return Output(out, "a Hugging Face folder", files=[])
        if self.format == "fst":
            return Output(out, "a folder with den.fst", files=[out / "den.fst", out / "pdfs.txt"])
        if self.format == "onnx":
            return Output(out, "an ONNX model", [".onnx"])
        return Output(out, "a fairseq checkpoint", TORCH_EXTENSIONS)


def export(config: ExportConfig) -> None:
    out = config.output().path
    pretrained = load_pretrained(str(config.checkpoint))
    recogniser = pretrained.recogniser
    if config.format == "hf":
        with locked(beside(out.absolute(), "lock"), out):
            logger.info(f"Wrote {out}, for transformers' {export_hf(pretrained, out)}.")
        return
    if config.format == "fst":
        task = task_of(recogniser) if recogniser else FinetuningTask
        with locked(beside(out / "den.fst", "lock"), out) if recogniser else nullcontext():
            task.export_graph(recogniser.vocabulary if recogniser else {}, out)
        logger.info(f"Wrote den.fst and pdfs.txt, which names its labels, to {out}.")
        return
    if config.format == "fairseq":
        export_fairseq(pretrained, out)
        logger.info(f"Wrote {out}.")
    else:
        require(not pretrained.head_problem, str(pretrained.head_problem))
        error = export_onnx(recogniser or pretrained.model, out, config.precision == "int8")
        logger.info(f"Wrote {out}. In fp32, onnxruntime agrees with the model to {error:.0e}.")
        if config.precision == "int8":
            logger.info("int8 changes some outputs, so check its error rate on your dev set.")
        if out.stat().st_size < 2**27 and weights_file(out).exists():
            logger.info(f"Its weights are in {weights_file(out)}. Keep the two together.")
