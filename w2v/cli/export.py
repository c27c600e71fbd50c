"""w2v export"""

from dataclasses import dataclass
from pathlib import Path

from w2v.checkpoints.fairseq import export_fairseq
from w2v.checkpoints.loading import load_trained
from w2v.checkpoints.onnx import export_onnx
from w2v.cli.hydra_app import run_simple
from w2v.errors import require
from w2v.progress import say
from w2v.settings import check_choice


@dataclass
class ExportConfig:
    checkpoint: str | None = None
    format: str | None = None  # fairseq or onnx
    out: str | None = None

    def __post_init__(self) -> None:
        require(
            self.checkpoint and self.format and self.out,
            "Say what to do: w2v export checkpoint=RUN format=fairseq|onnx out=FILE.",
        )
        check_choice("", self, "format", ("fairseq", "onnx"))


def main(arguments: list[str]) -> None:
    run_simple("export", ExportConfig, arguments, _job)


def _job(config: ExportConfig) -> None:
    source, out = (Path(str(path)).expanduser() for path in (config.checkpoint, config.out))
    trained = load_trained(source)
    require(not out.is_dir(), f"out={out} is a folder. Give the name of a file.")
    require(
        not (
            out.exists()
            and (out.samefile(source) or out.resolve().parent == source.resolve() / "checkpoints")
        ),
        f"out={out} is the checkpoint itself, whose optimiser state would be lost. Choose another.",
    )
    if config.format == "fairseq":
        export_fairseq(trained.model, trained.task, trained.update, out)
        say(f"Wrote {out}.")
    else:
        error = export_onnx(trained.model, out)
        say(f"Wrote {out}. onnxruntime agrees with the model to {error:.0e}.")
