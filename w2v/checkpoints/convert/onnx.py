"""Export to ONNX, with dynamic batch size and length."""

import contextlib
import copy
import io
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from w2v.errors import W2VError, import_extra, require
from w2v.models import Wav2Vec
from w2v.models.base import Encoder
from w2v.models.wav2vec.blocks import GruAggregator
from w2v.ops.backend import use_backend
from w2v.utils.files import atomic_path


class _GruNode(nn.Module):
    """ONNX's own GRU. The exporter would unroll torch's over a fixed number of frames."""

    def __init__(self, gru: nn.GRU) -> None:
        super().__init__()
        self.width = gru.hidden_size
        for name, weight in gru.named_parameters():
            reset, update, new = weight.detach().chunk(3)
            self.register_buffer(name, torch.cat([update, reset, new])[None])  # ONNX's order

    def forward(self, x: Tensor) -> tuple[Tensor]:
        weights = dict(self.named_buffers())
        bias = torch.cat([weights["bias_ih_l0"], weights["bias_hh_l0"]], dim=1)
        y = torch.onnx.ops.symbolic(
            "GRU",
            (x.transpose(0, 1), weights["weight_ih_l0"], weights["weight_hh_l0"], bias),
            {"hidden_size": self.width, "linear_before_reset": 1},
            dtype=x.dtype,
            shape=(x.shape[1], 1, x.shape[0], self.width),
        )
        return (y.squeeze(1).transpose(0, 1),)


class _Outputs(nn.Module):
    def __init__(self, model: Wav2Vec) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        if isinstance(self.model.aggregator, GruAggregator):
            self.model.aggregator.gru = _GruNode(self.model.aggregator.gru)  # type: ignore[assignment]

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        out = self.model(waveforms, lengths)
        return (out.z, out.c, out.lengths, *(() if out.codes is None else (out.codes,)))


def export_onnx(model: Encoder, out: Path) -> float:
    """Write the graph, check it with onnxruntime on another shape, and return the error found."""
    if not isinstance(model, Wav2Vec):
        raise W2VError("format=onnx is for pre-trained wav2vec and vq-wav2vec models.")
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    module = _Outputs(model).eval()
    names = ["z", "c", "frames", *(["codes"] if model.quantizer else [])]
    batch = torch.export.Dim.DYNAMIC
    samples = torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # only the command exports
    with atomic_path(out) as scratch:
        with (
            use_backend("plain"),
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            warnings.simplefilter("ignore")  # all about the exporter's own internals
            program = torch.onnx.export(
                module,
                _sample(model, [40, 25]),
                input_names=["waveforms", "lengths"],
                output_names=names,
                dynamic_shapes=({0: batch, 1: samples}, {0: batch}),
                dynamo=True,
            )
        assert program
        scratch.write_bytes(program.model_proto.SerializeToString())

        waveforms, lengths = _sample(model, [71, 9, 33])
        session = runtime.InferenceSession(str(scratch), providers=["CPUExecutionProvider"])
        theirs = session.run(
            ["z"] if model.quantizer else ["z", "c"],
            {"waveforms": waveforms.numpy(), "lengths": lengths.numpy()},
        )
        with torch.no_grad():
            expected = model(waveforms, lengths)
        # A near tie between two codes may fall either way, so a quantised model is judged by z.
        pairs = zip((expected.z, expected.c), map(torch.from_numpy, theirs), strict=False)
        error = max(float((a - b).abs().max() / a.abs().max().clamp(min=1e-9)) for a, b in pairs)
        require(
            error < 1e-3,
            f"The ONNX graph differs from the model by {error:.1e}, so it is not written. "
            "Upgrade torch, onnxscript and onnxruntime.",
        )
    return error


def _sample(model: Wav2Vec, frames: list[int]) -> tuple[Tensor, Tensor]:
    lengths = torch.tensor([model.geometry.samples(count) + 7 for count in frames])
    noise = torch.Generator().manual_seed(0)
    return torch.randn(len(frames), int(lengths.max()), generator=noise), lengths
