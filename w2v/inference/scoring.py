"""A recogniser's logits for audio of any length, which transcription and alignment start from."""

import contextlib
import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from w2v.checkpoints.loading import load_pretrained
from w2v.data.batch import Example
from w2v.data.batcher import LocalBatch
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.source import SourceConfig
from w2v.data.utterance import Reject, Utterance
from w2v.errors import W2VError, require
from w2v.inference.featurizer import PRECISIONS, Featurizer, apply_precision
from w2v.inference.long_logits import LongLogits
from w2v.models.asr.recogniser import LOGITS, Recogniser
from w2v.models.base import Encoder, evaluating
from w2v.ops.backend import tuned_for
from w2v.utils.devices import DEVICES, autocast, pick_device
from w2v.utils.settings import (
    MOST_WORKERS,
    SAMPLE_RATE,
    CommandConfig,
    check_choice,
    check_limit,
    check_range,
    free_setting,
    setting,
)

_CPU_BATCH_SECONDS = 20.0  # more would leave its cache
_GPU_BATCH_SECONDS = 200.0


@dataclass
class ScoringConfig(CommandConfig, SourceConfig):
    device: str = free_setting("auto", "auto, cpu or cuda")
    precision: str = setting("fp32", "fp32, bf16, fp16, or int8 on a CPU")
    batch_seconds: float | None = free_setting(
        None, "audio in one forward pass; null: 20 on a CPU, 200 on a GPU"
    )
    workers: int = free_setting(2, "processes that read audio")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("", self, "precision", PRECISIONS)
        check_choice("", self, "device", DEVICES)
        check_range("", self, "batch_seconds", above=0, below=1e6)
        check_range("", self, "workers", at_least=0)
        check_limit("", self, "workers", MOST_WORKERS)


class Scored(NamedTuple):
    logits: Any  # [T, outputs]: an array, or `LongLogits` where that would be too large
    samples: int


class Scorer:
    def __init__(self, model: Recogniser, config: ScoringConfig) -> None:
        self.model = model
        self._workers = config.workers
        seconds = _GPU_BATCH_SECONDS if model.device.type == "cuda" else _CPU_BATCH_SECONDS
        precision = apply_precision(model, config.precision)
        self._featurizer = Featurizer(model, LOGITS, precision, config.batch_seconds or seconds)

    def corpus(
        self, index: CorpusIndex, rows: np.ndarray
    ) -> Iterator[tuple[Utterance, Scored | Reject]]:
        """In any order."""
        usable = index.samples[rows] != UNUSABLE
        yield from ((index[row], Reject(str(index[row].problem))) for row in rows[~usable])
        with contextlib.closing(self._featurizer.read(index, rows[usable], self._workers)) as read:
            for local in read:
                yield from ((utterance, Reject(reason)) for utterance, reason in local.rejects)
                for example, logits in self._logits_of(local):
                    yield example.utterance, _checked(example, logits)

    def waveform(self, audio: np.ndarray) -> Scored | Reject:
        example = self._featurizer.prepare(Utterance("", ""), audio)
        return _checked(*next(self._logits_of(LocalBatch(self._featurizer.batcher([example])))))

    def seconds_at(self, frame: int, samples: int) -> float:
        """Where that frame begins, in an utterance of this length."""
        return min(max(0, self._featurizer.geometry.centre(frame - 0.5)), samples) / SAMPLE_RATE

    def _logits_of(self, local: LocalBatch) -> Iterator[tuple[Example, Any]]:
        featurizer = self._featurizer
        long = [e for e in local.examples if LongLogits.suit(self.model, len(e.audio))]
        if long:
            rest = [e for e in local.examples if not any(e is other for other in long)]
            local = LocalBatch(featurizer.batcher(rest))
        yield from featurizer(local)
        for example in long:
            audio = torch.from_numpy(example.audio).to(featurizer.device)
            with autocast(featurizer.device, featurizer.precision):
                logits = LongLogits.of(self.model, audio)
            yield example, logits


def _checked(example: Example, logits: Any) -> Scored | Reject:
    is_finite = logits.is_finite() if isinstance(logits, LongLogits) else np.isfinite(logits).all()
    if not is_finite:
        return Reject("not finite: the model's output")
    return Scored(logits, len(example.audio))


@contextlib.contextmanager
def open_scorer(
    source: str | os.PathLike[str] | Encoder, config: ScoringConfig
) -> Iterator[Scorer]:
    """A model that the caller gives stays on its device unless `device` is set, and as it was."""
    given = source if isinstance(source, Encoder) else None
    stays = given is not None and config.device == "auto"
    device = given.device if given is not None and stays else pick_device(config.device)
    model = source if isinstance(source, Encoder) else _load(source)
    if not isinstance(model, Recogniser):
        raise W2VError(
            f"{source if given is None else 'The model'} is pre-trained only, and has no "
            "vocabulary. Make a recogniser of it first: w2v finetune checkpoint=CHECKPOINT "
            "data=TRANSCRIBED_AUDIO"
        )
    if model.device != device or config.precision == "int8":
        model = (model if given is None else copy.deepcopy(model)).to(device)
    with tuned_for(device), evaluating(model):
        yield Scorer(model, config)


def _load(checkpoint: str | os.PathLike[str]) -> Encoder:
    pretrained = load_pretrained(checkpoint)
    require(not pretrained.head_problem, str(pretrained.head_problem))
    return pretrained.recogniser or pretrained.model
