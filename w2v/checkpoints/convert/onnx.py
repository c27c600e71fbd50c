"""Export to ONNX, with dynamic batch size and length."""

import contextlib
import io
import json
import logging
import unicodedata
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from w2v.decoding.chain import ChainUnits
from w2v.errors import W2VError, import_extra, require
from w2v.models.base import Encoder
from w2v.models.classifier import Classifier
from w2v.models.recogniser import LOGITS, FineTuned, Recogniser
from w2v.models.wav2vec import GruAggregator
from w2v.models.windows import CONTEXT_SAMPLES, KEPT_SAMPLES, WHOLE_SAMPLES
from w2v.ops.backend import use_backend
from w2v.ops.cpu.int8 import NARROWEST
from w2v.ops.lengths import Lengths
from w2v.registry import TASKS
from w2v.tasks.asr.ctc import CtcTask
from w2v.tasks.asr.recognition import task_of
from w2v.text.tokens import Tokens
from w2v.utils.files import scratch_folder
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

_VERSION = 1  # of the metadata
_OPSET = 20  # torch's default moves with its releases, and a deployed runtime does not
_MOST_BYTES = 1_500_000_000  # of weights in the graph's own file, which protobuf limits to 2 GiB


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
    def __init__(self, model: Encoder) -> None:
        super().__init__()
        self.model = model
        known = model.layer_names()
        self.layers = (
            [LOGITS] if LOGITS in known else [n for n in ("z", "c", "codes") if n in known]
        )
        self.names = [*self.layers[:2], "frames", *self.layers[2:]]
        if isinstance(model, Classifier):
            self.names = [LOGITS, "probabilities"]

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model.layers(self.layers, waveforms, lengths)
        if isinstance(self.model, Classifier):
            return outputs[LOGITS][:, 0], outputs[LOGITS][:, 0].softmax(1)
        geometry = self.model.layer_geometry(self.layers[0])
        outputs["frames"] = geometry.lengths(Lengths(lengths)).each
        return tuple(outputs[name] for name in self.names)


def weights_file(out: Path) -> Path:
    """Where the weights lie, if they are too large for the graph's own file."""
    return out.with_name(f"{out.name}.data")


def export_onnx(model: Encoder, out: Path, int8: bool = False) -> float:
    """Write the graph, check it with onnxruntime on another shape, and return the error."""
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    module = _Outputs(model).eval()
    waveforms, lengths = _sample(model, [71, 9, 33])
    with torch.no_grad():
        expected = dict(zip(module.names, module(waveforms, lengths), strict=True))
    # A near tie between two codes may fall either way, so a quantised model is judged by z.
    judged = ["z"] if "codes" in module.layers else module.layers

    def error_of(path: Path) -> float:
        session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
        outputs = session.run(judged, {"waveforms": waveforms.numpy(), "lengths": lengths.numpy()})
        errors = []
        for name, output in zip(judged, outputs, strict=True):
            difference = (expected[name] - torch.from_numpy(output)).abs().max()
            errors.append(float(difference / expected[name].abs().max().clamp(min=1e-9)))
        return max(errors)

    with scratch_folder(out) as scratch:
        path = scratch / "exact" / out.name
        path.parent.mkdir()
        program = _trace(module)
        for graph in (program.model.graph, *program.model.functions.values()):
            for node in graph.all_nodes():
                node.metadata_props.clear()  # torch's stack traces, with the user's own paths
        program.model.metadata_props["w2v"] = json.dumps(_description(model, module.layers[0]))
        size = sum(weight.nbytes for weight in model.state_dict().values())
        program.save(path, external_data=size > _MOST_BYTES)
        del program
        error = error_of(path)
        require(
            error < 1e-3,  # far above rounding, and far below a wrong graph's
            f"The ONNX graph differs from the model by {error:.1e}, so it is not written. "
            "Upgrade torch, onnxscript and onnxruntime.",
        )
        if int8:
            path = _quantised(path, scratch / out.name, size / 4 > _MOST_BYTES)
            error_of(path)  # int8 is inexact, so this checks only that the graph runs
        if weights_file(path).exists():
            weights_file(path).replace(weights_file(out))
        path.replace(out)
    return error


def _trace(module: _Outputs) -> Any:
    free = torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        stack.enter_context(use_backend("plain"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # all about the exporter's own internals
        for part in list(module.modules()):
            if isinstance(part, GruAggregator):
                stack.callback(setattr, part, "gru", part.gru)
                part.gru = _GruNode(part.gru)  # type: ignore[assignment]
        try:
            return torch.onnx.export(
                module,
                _sample(module.model, [40, 25]),
                input_names=["waveforms", "lengths"],
                output_names=module.names,
                dynamic_shapes=({0: free, 1: free}, {0: free}),
                opset_version=_OPSET,
                dynamo=True,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise W2VError(
                f"torch cannot write this {module.model.config.name} encoder as ONNX ({cause}). It "
                "must not branch on a tensor's value or on the length."
            ) from error


def _quantised(exact: Path, out: Path, is_large: bool) -> Path:
    """Only linear layers are quantised: onnxruntime's int8 convolutions are slower than fp32."""
    onnx = import_extra("onnx", "onnx")
    quantization = import_extra("onnxruntime.quantization", "onnx")
    graph = onnx.load(str(exact))
    del graph.graph.value_info[:]  # the quantiser infers shapes anew, and would disagree
    shapes = {weight.name: weight.dims for weight in graph.graph.initializer}
    wide = [
        node.name
        for node in graph.graph.node
        if node.op_type == "MatMul" and min(shapes.get(node.input[1]) or [0]) >= NARROWEST
    ]
    if not wide:
        logger.info("precision=int8 changes nothing: this model has no wide linear layer.")
        return exact
    logging.getLogger().setLevel(logging.ERROR)  # silences advice that is for other graphs
    quantization.quantize_dynamic(
        graph,
        out,
        nodes_to_quantize=wide,
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=True,  # without VNNI, sums of 8-bit products saturate
        use_external_data_format=is_large,
    )
    return out


def _description(model: Encoder, layer: str) -> dict[str, Any]:
    geometry = model.geometry if isinstance(model, Classifier) else model.layer_geometry(layer)
    about: dict[str, Any] = {"version": _VERSION, "sample_rate": SAMPLE_RATE, **asdict(geometry)}
    about["whole_samples"] = 2**62 if model.is_exact_in_chunks(layer) else WHOLE_SAMPLES
    about |= {"window_samples": KEPT_SAMPLES, "context_samples": CONTEXT_SAMPLES}
    if isinstance(model, Recogniser) and issubclass(task_of(model), CtcTask):
        about["vocabulary"] = _vocabulary(model.vocabulary)
    elif isinstance(model, Recogniser):
        about["pdfs"] = ChainUnits(**model.vocabulary["units"]).pdf_names()
    elif isinstance(model, FineTuned):
        task: Any = TASKS[model.task_settings["name"]].module
        about["labels"] = task.output_names(model.vocabulary)
    return about


def _vocabulary(stored: dict[str, Any]) -> dict[str, Any]:
    """With all that greedy decoding needs worked out, so that it takes ten lines anywhere."""
    tokens = Tokens.of(stored)
    joiner = "" if tokens.by_letters or tokens.spaced else "-"
    cased = tokens.normalise.upper if stored.get("upper_case") else str
    fold = str if tokens.spaced else tokens.normalise.with_punctuation()

    def text_of(name: str) -> str:
        parts = name.split(tokens.separator) if tokens.separator else [name]
        text = cased(" ".join(map(fold, parts)))
        return f" {text} " if tokens.spaced else text

    texts: list[str | int] = [text_of(name) for name in tokens.names]
    for label, name in enumerate(tokens.names):
        if label in tokens.silent or name == tokens.surround:
            texts[label] = " " if name == tokens.surround else ""
    for repeats in range(1, tokens.replabel + 1):
        texts[tokens.labels[f"<{repeats}>"]] = repeats
    words = {}
    for word, spellings in reversed(tokens.lexicon.items()):  # so that the first homophone wins
        for spelling in spellings:
            spelt = joiner.join(filter(None, (text_of(token).strip() for token in spelling)))
            words[unicodedata.normalize("NFC", spelt)] = cased(word)
    words = {spelt: word for spelt, word in words.items() if spelt != word and not tokens.spaced}
    return {
        "names": tokens.names,
        "blank": tokens.blank,
        "separator": tokens.separator,
        "texts": texts,
        "joiner": joiner,
        "words": words,
    }


def _sample(model: Encoder, frames: list[int]) -> tuple[Tensor, Tensor]:
    last = "c" if isinstance(model, Classifier) else model.layer_names()[-1]
    geometry = model.layer_geometry(last)
    lengths = torch.tensor([geometry.samples(count) + 7 for count in frames])
    noise = torch.Generator().manual_seed(0)
    return torch.randn(len(frames), int(lengths.max()), generator=noise), lengths
