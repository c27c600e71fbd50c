"""w2v export"""

import logging
from dataclasses import dataclass
from pathlib import Path

from w2v.checkpoints.convert.fairseq import export_fairseq
from w2v.checkpoints.convert.hugging_face import export_hf
from w2v.checkpoints.convert.onnx import export_onnx
from w2v.checkpoints.loading import load_pretrained
from w2v.checkpoints.pretrained import Pretrained
from w2v.cli.hydra_app import run_simple
from w2v.decoding.chain import ChainUnits, denominator_of
from w2v.decoding.openfst import write_graph
from w2v.errors import W2VError, require
from w2v.utils.files import write_text
from w2v.utils.settings import check_choice

logger = logging.getLogger(__name__)


@dataclass
class ExportConfig:
    checkpoint: str | None = None
    format: str | None = None
    out: str | None = None

    def __post_init__(self) -> None:
        require(
            self.checkpoint and self.format and self.out,
            "Say what to do: w2v export checkpoint=RUN format=fairseq|hf|onnx|fst out=PATH.",
        )
        check_choice("", self, "format", ("fairseq", "hf", "onnx", "fst"))


def main(arguments: list[str]) -> None:
    run_simple("export", ExportConfig, arguments, _job)


def _job(config: ExportConfig) -> None:
    source, out = (Path(str(path)).expanduser() for path in (config.checkpoint, config.out))
    trained = load_pretrained(str(config.checkpoint))
    if config.format == "hf":
        logger.info(f"Wrote {out}, for transformers' {export_hf(trained, out)}.")
        return
    if config.format == "fst":
        _export_graph(trained, out)
        return
    require(not out.is_dir(), f"out={out} is a folder. Give the name of a file.")
    inside = out.resolve().parent == source.resolve() / "checkpoints"
    require(
        not (out.exists() and (inside or (source.exists() and out.samefile(source)))),
        f"out={out} is the checkpoint itself, whose optimiser state would be lost. Choose another.",
    )
    if config.format == "fairseq":
        export_fairseq(trained.model, trained.task, trained.update, out)
        logger.info(f"Wrote {out}.")
    else:
        error = export_onnx(trained.recogniser or trained.model, out)
        logger.info(f"Wrote {out}. onnxruntime agrees with the model to {error:.0e}.")


def _export_graph(trained: Pretrained, out: Path) -> None:
    if not trained.recogniser or trained.recogniser.task != "lfmmi":
        raise W2VError("format=fst writes the denominator graph of a task=lfmmi run. Give one.")
    vocabulary = trained.recogniser.vocabulary
    write_graph(denominator_of(vocabulary), out / "den.fst")
    names = ["<eps>", *ChainUnits(**vocabulary["units"]).pdf_names()]
    write_text(out / "pdfs.txt", "".join(f"{name} {label}\n" for label, name in enumerate(names)))
    logger.info(f"Wrote den.fst and pdfs.txt, which names its labels, to {out}.")
