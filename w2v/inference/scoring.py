"""A fine-tuned model's logits for audio of any length, for transcripts, alignments and labels."""

import contextlib
import copy
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.checkpoints import CheckpointSource, open_checkpoint
from w2v.data.batch import Example, LocalBatch, collate
from w2v.data.index import CorpusIndex
from w2v.data.scan import scan
from w2v.data.sources import open_source
from w2v.data.stores.base import Result, Rows
from w2v.data.utterance import Reject, Utterance
from w2v.errors import W2VError, require
from w2v.inference.featurizer import Featurizer, InferenceConfig, apply_precision
from w2v.models.base import Encoder, evaluating
from w2v.models.recogniser import LOGITS, FineTuned, Recogniser
from w2v.models.windows import WHOLE_SAMPLES, in_windows
from w2v.ops.backend import tuned_for
from w2v.ops.lengths import Lengths
from w2v.utils.devices import autocast
from w2v.utils.settings import SAMPLE_RATE, as_paths, free_setting

_CPU_BATCH_SECONDS = 20.0  # a larger batch would not stay in the processor's cache
_GPU_BATCH_SECONDS = 200.0
_MOST_LOGITS = 1 << 25  # that are held at once: 128 MiB
_BLOCK_FRAMES = 1000

ModelSource = str | os.PathLike[str] | CheckpointSource | Encoder


@dataclass
class RecognitionConfig(InferenceConfig):
    batch_seconds: float | None = free_setting(
        None, "audio in one forward pass; null: 20 on a CPU, 200 on a GPU"
    )


class Scored(NamedTuple):
    logits: Any  # [T, outputs]: an array, or `LongLogits` where that would be too large
    samples: int
    utterance: Utterance


class FrameScorer:
    def __init__(self, model: FineTuned, config: RecognitionConfig) -> None:
        self.model: Any = model  # of the kind that `open_scorer` was asked for
        self._workers = config.workers
        seconds = _GPU_BATCH_SECONDS if model.device.type == "cuda" else _CPU_BATCH_SECONDS
        precision = apply_precision(model, config.precision)
        self._featurizer = Featurizer(model, LOGITS, precision, config.batch_seconds or seconds)

    def corpus(
        self, index: CorpusIndex, rows: np.ndarray
    ) -> Generator[tuple[int, Scored | Reject], None, None]:
        """Each row's number with its logits, in any order."""
        return self._featurizer.map(self._score, index, rows, self._workers)

    def audio(
        self, audio: Any, config: RecognitionConfig, finish: Callable[[Scored | Reject], Result]
    ) -> list[tuple[str, Result]]:
        """For a caller's paths or waveforms: each id with what `finish` makes of its logits."""
        waveforms = audio if isinstance(audio, list | tuple) else [audio]
        if waveforms and all(hasattr(waveform, "shape") for waveform in waveforms):
            return [("", finish(self._score_waveform(one))) for one in waveforms]
        index = scan([open_source(name, config) for name in as_paths(audio) or []])
        results = {row: finish(scored) for row, scored in self.corpus(index, np.arange(len(index)))}
        names = map(Rows(index).distinct_id, index)
        return [(name, results[row]) for row, name in enumerate(names)]

    def seconds_at(self, frame: int, scored: Scored) -> float:
        """Where that frame begins, in seconds from the utterance's start."""
        sample = min(max(0, self._featurizer.geometry.centre(frame - 0.5)), scored.samples)
        return scored.utterance.elapsed(sample / SAMPLE_RATE)

    def _score_waveform(self, waveform: Any) -> Scored | Reject:
        samples = torch.as_tensor(waveform).detach().float().cpu().numpy()
        require(samples.ndim == 1, f"A waveform must have one axis, not {samples.ndim}.")
        example = self._featurizer.prepare(Utterance("", ""), samples)
        return next(self._score(LocalBatch([collate([example])])))[1]

    def _score(self, local: LocalBatch) -> Iterator[tuple[Example, Scored | Reject]]:
        featurizer = self._featurizer
        long = [e for e in local.examples if LongLogits.suit(self.model, len(e.audio))]
        if long:
            rest = [e for e in local.examples if not any(e is other for other in long)]
            local = LocalBatch(featurizer.batcher.micro_batches(rest))
        for example, logits in featurizer(local):
            yield example, as_scored(example, logits)
        for example in long:
            audio = torch.from_numpy(example.audio).to(featurizer.device)
            with autocast(featurizer.device, featurizer.precision):
                lazy = LongLogits.of(self.model, audio)
            yield example, as_scored(example, lazy)


def as_scored(example: Example, logits: Any) -> Scored | Reject:
    if not (logits.is_finite() if isinstance(logits, LongLogits) else np.isfinite(logits).all()):
        return Reject("not finite: the model's output")
    return Scored(logits, len(example.audio), example.utterance)


@contextlib.contextmanager
def open_scorer(
    source: ModelSource, config: RecognitionConfig, kind: type[FineTuned] = Recogniser
) -> Iterator[FrameScorer]:
    """A model that the caller gives is left as it was. It stays on its device unless one is set."""
    if not isinstance(source, CheckpointSource | Encoder):
        source = open_checkpoint(source)
    is_callers = isinstance(source, Encoder)
    model = source if isinstance(source, Encoder) else _load(source)
    device = model.device if is_callers and config.device == "auto" else config.pick_device()
    if not isinstance(model, kind):
        has = "is pre-trained only, and has no vocabulary"
        if isinstance(model, FineTuned):
            has = f"has a head for task={model.task_settings['name']}"
        task = (
            "ctc data=TRANSCRIBED_AUDIO" if kind is Recogniser else "classify data=LABELLED_AUDIO"
        )
        raise W2VError(
            f"{'The model' if is_callers else source} {has}. Make a {kind.__name__.lower()} of it "
            f"first: w2v finetune checkpoint=CHECKPOINT task={task}"
        )
    if model.device != device or config.precision == "int8":
        model = (copy.deepcopy(model) if is_callers else model).to(device)
    with tuned_for(device), evaluating(model):
        yield FrameScorer(model, config)


def _load(checkpoint: CheckpointSource) -> Encoder:
    pretrained = checkpoint.load()
    require(not pretrained.head_problem, str(pretrained.head_problem))
    return pretrained.recogniser or pretrained.model


@dataclass
class LongLogits:
    """Stands for a long recording's [T, tokens], which for thousands of tokens would not fit.

    It keeps the last layer's input, and multiplies a slice of frames on demand. So a search that
    goes in blocks holds one block at a time.
    """

    hidden: Tensor  # [T, C]
    weight: Tensor  # [tokens, C]
    bias: Tensor

    @staticmethod
    def suit(model: Recogniser, samples: int) -> bool:
        tokens, width = model.readout.head.output.weight.shape
        frames = model.layer_geometry(LOGITS).frames(samples)
        return samples > WHOLE_SAMPLES and tokens > width and frames * tokens > _MOST_LOGITS

    @classmethod
    def of(cls, model: Recogniser, audio: Tensor) -> "LongLogits":
        readout = model.readout

        def hidden(window: Tensor) -> Tensor:
            lengths = Lengths.of(None, window[None])
            x = readout.mix(model.layers(readout.config.layers, window[None]))
            return readout(x, window[None], lengths)[0][0].float().cpu()

        output = readout.head.output
        weight, bias = (x.detach().float().cpu() for x in (output.weight, output.bias))
        return cls(in_windows(hidden, model.layer_geometry(LOGITS), audio), weight, bias)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.hidden), len(self.weight)

    def __len__(self) -> int:
        return len(self.hidden)

    def __getitem__(self, frames: slice) -> np.ndarray:
        return F.linear(self.hidden[frames], self.weight, self.bias).numpy()

    def argmax(self, axis: int) -> np.ndarray:
        assert axis == 1
        best = np.empty(len(self), np.int64)
        for start in range(0, len(self), _BLOCK_FRAMES):
            block = slice(start, start + _BLOCK_FRAMES)
            best[block] = self[block].argmax(1)
        return best

    def is_finite(self) -> bool:
        extremes = [torch.stack(x.aminmax()) for x in (self.hidden, self.weight, self.bias)]
        return bool(torch.cat(extremes).isfinite().all())
