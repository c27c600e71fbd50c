"""What the tasks that learn from transcripts share: the front end, masking and freezing."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, Example
from w2v.data.stores.readers import ExtractedFeatures, FeatureCache
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.models.asr.recogniser import Readout, ReadoutConfig
from w2v.models.base import Encoder
from w2v.ops.lengths import Lengths
from w2v.tasks.base import Loss, Metrics, Task, too_short
from w2v.tasks.masks import block_mask
from w2v.text.error_rates import Errors
from w2v.text.normalise import words_of
from w2v.utils.heartbeat import heartbeat
from w2v.utils.settings import SAMPLE_RATE, check_range

_SAMPLES_SHOWN = 3


@dataclass
class FinetuningConfig(ReadoutConfig):
    lexicon: str | None = None
    features: str | None = None  # a folder from `w2v extract`, used while the encoder is frozen
    unfreeze_after: int | None = None  # updates; None: never
    encoder_lr_ratio: float = 0.1  # the encoder's learning rate over optim.lr
    cache: bool = True  # keep a frozen encoder's features in the run folder
    longest_seconds: float = 40.0  # labelled audio is never cropped
    time_mask_share: float = 0.15
    time_mask_ms: float = 50.0
    channel_mask_share: float = 0.2
    channel_mask_size: int = 4

    def __post_init__(self) -> None:
        check_range("task", self, "unfreeze_after", at_least=0)
        check_range("task", self, "time_mask_share channel_mask_share", at_least=0, below=1)
        positive = "encoder_lr_ratio longest_seconds time_mask_ms channel_mask_size"
        check_range("task", self, positive, above=0)


class FinetuningTask(Task):
    reads_text = True
    config: FinetuningConfig
    readout: Readout  # `set_vocabulary` builds it, once the number of outputs is known
    stored: FeatureCache | ExtractedFeatures | None = None

    def __init__(self, config: FinetuningConfig, model: Encoder) -> None:
        super().__init__()
        self.config, self.model = config, model
        model.locate(config.layer)
        model.requires_grad_(config.unfreeze_after is not None)
        self._samples: list[dict[str, str]] = []

    @abstractmethod
    def fewest_frames(self, words: list[str]) -> int | Reject:
        """Of output, for a path through these words; or why they have none."""

    @abstractmethod
    def labels(self, words: list[str]) -> Any:
        """What `criterion` finds in an example's `labels`."""

    @abstractmethod
    def criterion(self, hidden: Tensor, frames: Lengths, batch: Batch) -> tuple[Loss, Tensor]:
        """The loss and the logits [B, T, outputs]. An example without labels has no term."""

    @abstractmethod
    def count_errors(self, examples: list[Example], logits: list[np.ndarray]) -> dict[str, int]:
        """Validation's counts from decoding, under the same names for any examples."""

    def terms(self, frames: int) -> int:
        return 1

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        heartbeat()  # a large corpus takes minutes
        if not (words := words_of(utterance.text)):
            return Reject("no transcript: the list gives no text for it")
        if isinstance(needed := self.fewest_frames(words), Reject):
            return needed
        geometry, limit = self.readout.geometry, self.config.longest_seconds
        if geometry.frames(samples) < needed:
            return too_short(samples, geometry.samples(needed), "its transcript")
        if samples > limit * SAMPLE_RATE:
            seconds = samples / SAMPLE_RATE
            return Reject(f"too long: {seconds:.1f} s, and task.longest_seconds is {limit:g}")
        return Accept(self.terms(geometry.frames(samples)), croppable=False)

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator) -> Example:
        config, readout = self.config, self.readout
        frames = readout.input_geometry.frames(len(audio))
        span = round(config.time_mask_ms / 1000 * SAMPLE_RATE / readout.input_geometry.stride)
        # Half the share on either side of it, so that some examples are nearly clean.
        shares = rng.uniform(0.5, 1.5, 2) * (config.time_mask_share, config.channel_mask_share)
        hidden_frames, hidden_channels = (shares * (frames, readout.width)).astype(int)
        extras = {
            "time_mask": block_mask(rng, frames, hidden_frames, max(1, span)),
            "channel_mask": block_mask(
                rng, readout.width, hidden_channels, config.channel_mask_size
            ),
            "features": self._stored_features(utterance, audio, frames),
        }
        usable = isinstance(self.admit(utterance, len(audio)), Accept)
        labels = self.labels(words_of(utterance.text)) if usable else None
        return Example(utterance, audio, extras, labels)

    def forward(self, batch: Batch, update: int) -> Loss:
        return self._run(batch, update)[0]

    def evaluate(self, batch: Batch, update: int = 0) -> Metrics:
        loss, logits = self._run(batch, update)
        rows, frames = logits.float().cpu().numpy(), self.readout.geometry.frames
        real = [row[: frames(len(e.audio))] for row, e in zip(rows, batch.examples, strict=False)]
        counts = self.count_errors(list(batch.examples), real)
        found = {name: torch.tensor(count, device=logits.device) for name, count in counts.items()}
        return {"sum": loss.sum, "count": loss.count, **loss.metrics, **found}

    def count_words(self, examples: list[Example], hypotheses: list[list[str]]) -> dict[str, int]:
        errors = Errors()
        for example, hypothesis in zip(examples, hypotheses, strict=True):
            errors.add(reference := words_of(example.utterance.text), hypothesis)
            if len(self._samples) < _SAMPLES_SHOWN:
                pair = {"reference": " ".join(reference), "hypothesis": " ".join(hypothesis)}
                self._samples.append(pair)
        return {"word_errors": errors.count, "words": errors.length}

    def take_samples(self) -> list[dict[str, str]]:
        samples, self._samples = self._samples, []
        return samples

    def is_frozen(self, update: int) -> bool:
        """The trial of memory at start-up is update -1, and must meet the larger need."""
        return self.config.unfreeze_after is None or 0 <= update < self.config.unfreeze_after

    def model_rate(self, update: int) -> float:
        return 0.0 if self.is_frozen(update) else self.config.encoder_lr_ratio

    def after_update(self) -> None:
        self.readout.head.keep_orthonormal()

    def compile(self, **options: Any) -> None:  # type: ignore[override]
        """The networks alone. A criterion's loops would tie a graph to one batch's transcripts."""
        for owner, name in ((self.model, "layer"), (self.readout.head, "hidden")):
            setattr(owner, name, torch.compile(getattr(owner, name), **options))

    def encode(self, batch: Batch, frozen: bool) -> Tensor:
        if self.model.training != (learning := self.training and not frozen):
            self.model.train(learning)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            return self.model.layer(self.config.layer, batch.waveforms, batch.lengths)[0]

    def _run(self, batch: Batch, update: int) -> tuple[Loss, Tensor]:
        batch, frozen = batch if batch.examples else self.dummy_batch(batch), self.is_frozen(update)
        if frozen and all(len(example.extras["features"]) for example in batch.examples):
            x = batch.extra(
                "features", self.readout.input_geometry.frames(batch.waveforms.shape[1])
            )
        else:
            x = self.encode(batch, frozen)
        x, frames = self.readout.inputs(x, batch.waveforms, batch.lengths)
        if self.training:
            time, channels = batch.extra("time_mask", x.shape[1]), batch.extras["channel_mask"]
            x = x.masked_fill(time[..., None] | channels[:, None], 0.0)
        return self.criterion(*self.readout.head.hidden(x, frames), batch)

    def _stored_features(self, utterance: Utterance, audio: np.ndarray, frames: int) -> np.ndarray:
        """Empty where there are none that fit, and the encoder then runs."""
        width = self.readout.layer_width
        found = self.stored.read(utterance, audio) if self.stored else None
        if found is None or found.ndim != 2 or len(found) != frames or found.shape[1] < width:
            return np.empty((0, width), np.float32)
        return np.asarray(found[:, :width], np.float32)  # without any appended log-mel
