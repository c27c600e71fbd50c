"""`w2v export`: a checkpoint in another tool's format."""

import logging
from dataclasses import dataclass
from pathlib import Path

from w2v.checkpoints.convert.fairseq import export_fairseq
from w2v.checkpoints.convert.hugging_face import export_hf
from w2v.checkpoints.convert.onnx import export_onnx
from w2v.checkpoints.loading import load_pretrained
from w2v.errors import require
from w2v.tasks.asr.finetuning import FinetuningTask, task_of
from w2v.utils.settings import CHECKPOINT_HELP, CommandConfig, check_choice, setting

logger = logging.getLogger(__name__)


@dataclass
class ExportConfig(CommandConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True)
    format: str | None = setting(None, "fairseq, hf, onnx, or fst for LF-MMI's graph", common=True)
    out: str | None = setting(None, "a file; for hf and fst, a folder", common=True)

    def __post_init__(self) -> None:
        require(
            self.checkpoint and self.format and self.out,
            "Say what to do: w2v export checkpoint=RUN format=fairseq|hf|onnx|fst out=PATH.",
        )
        check_choice("", self, "format", ("fairseq", "hf", "onnx", "fst"))


def export(config: ExportConfig) -> None:
    source, out = (Path(str(path)).expanduser() for path in (config.checkpoint, config.out))
    pretrained = load_pretrained(str(config.checkpoint))
    recogniser = pretrained.recogniser
    if config.format == "hf":
        logger.info(f"Wrote {out}, for transformers' {export_hf(pretrained, out)}.")
        return
    if config.format == "fst":
        task = task_of(recogniser) if recogniser else FinetuningTask
        task.export_graph(recogniser.vocabulary if recogniser else {}, out)
        logger.info(f"Wrote den.fst and pdfs.txt, which names its labels, to {out}.")
        return
    require(not out.is_dir(), f"out={out} is a folder. Give the name of a file.")
    inside = out.resolve().parent == source.resolve() / "checkpoints"
    require(
        not (out.exists() and (inside or (source.exists() and out.samefile(source)))),
        f"out={out} is the checkpoint itself, whose optimiser state would be lost. Choose another.",
    )
    if config.format == "fairseq":
        export_fairseq(pretrained, out)
        logger.info(f"Wrote {out}.")
    else:
        error = export_onnx(recogniser or pretrained.model, out)
        logger.info(f"Wrote {out}. onnxruntime agrees with the model to {error:.0e}.")
