"""One label for each utterance, such as its language, speaker, emotion or keyword."""

import copy
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.data.batch import Batch, Example
from w2v.data.index import stable_hash
from w2v.data.sources.splits import subfolder_of
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.errors import W2VError, require, suggest
from w2v.models.base import Encoder, Mask
from w2v.models.classifier import Classifier, PooledConfig, PooledReadout
from w2v.tasks.base import Display, Loss, Row, Sums, Vocabulary
from w2v.tasks.downstream import DownstreamConfig, DownstreamTask, Predictions, stored_readout
from w2v.utils.settings import check_range, setting

logger = logging.getLogger(__name__)

_MOST_CLASSES = 100_000
_CLASSES_SHOWN = 12
_MEASURING_UPDATES = 50  # whose features give the channels' statistics
_KEPT_UTTERANCES = 5_000  # of validation, for the calibration and the confusion matrix
_KEPT_LOGITS = 1 << 22
_TEMPERATURES = np.geomspace(1 / 16, 16, 65).tolist()


@dataclass
class ClassifyConfig(PooledConfig, DownstreamConfig):
    name: str = "classify"
    label_smoothing: float = setting(0.3, "share of each target that is spread over all classes")
    learn_held_out: bool = setting(
        False, "on a frozen encoder, learn from the held-out audio too; a twin head is validated"
    )
    longest_seconds: float = setting(
        86_400.0, "longer recordings are rejected; those over loader.crop_seconds are cropped"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("task", self, "label_smoothing", at_least=0, below=1)
        require(not self.features, "A classifier pools its own features. Give checkpoint= alone.")


class _Answer(NamedTuple):
    key: int  # a hash, so that the same ones are kept on any number of ranks
    label: int
    logits: np.ndarray


class ClassifyTask(DownstreamTask):
    config: ClassifyConfig
    readout: PooledReadout
    twin: PooledReadout  # with `learns_held_out`: trained alike, but never on held-out audio
    drawn: Tensor  # [classes]: the examples that training has seen, but for held-out ones
    moments: Tensor  # [2 * layer_width]: the mean of their features, and of those squared
    drawn_held_out: Tensor  # [classes], with `learns_held_out`

    utterances_an_update = 32
    output_settings = ("spans", "silence_ms")
    error_rate = "balanced_error"
    displays: ClassVar = {
        "valid_accuracy": Display("Accuracy", "accuracy {:.1%}", headline=True),
        "valid_majority_accuracy": Display("", "(majority {:.1%})", headline=True),
        "valid_macro_f1": Display("Macro-F1", "macro-F1 {:.1%}", headline=True),
        "valid_majority_macro_f1": Display("", "(majority {:.1%})", headline=True),
        "valid_balanced_error": Display("Mean error rate of the classes (%)"),
        "valid_balanced_error_chance": Display(""),
        "valid_temperature": Display("Temperature of the calibration"),
    }

    # Labels

    def build_vocabulary(self, utterances: Iterable[Utterance]) -> Vocabulary:
        named = Counter((u.label, subfolder_of(u.id)) for u in utterances if not u.problem)
        by_folder = not any(label for label, _ in named)
        counts: Counter[str] = Counter()
        for (label, folder), count in named.items():
            if name := folder if by_folder else label:
                counts[name] += count
        require(
            2 <= len(counts) <= _MOST_CLASSES,
            f"A classifier needs from 2 to {_MOST_CLASSES:,} classes, and data= has {len(counts)}. "
            "Give a table with a `label` column, or a folder with a subfolder for each class. If "
            "the column has another heading, give columns.label=HEADING.",
        )
        shown = ", ".join(f"{name} ({n})" for name, n in counts.most_common(_CLASSES_SHOWN))
        more = ", ..." if len(counts) > _CLASSES_SHOWN else ""
        logger.info(f"{len(counts)} classes{', by subfolder' * by_folder}: {shown}{more}")
        return {"outputs": sorted(counts), "by_folder": by_folder}

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.numbers = {label: number for number, label in enumerate(vocabulary["outputs"])}
        self.readout = PooledReadout(self.config, self.model, len(self.numbers))
        self.register_buffer("drawn", torch.zeros(len(self.numbers)))
        self.register_buffer("moments", torch.zeros(2 * self.readout.layer_width))
        # An encoder that learnt from the held-out audio would pass it on to the twin.
        self.learns_held_out = self.config.learn_held_out and self.config.unfreeze_after is None
        if self.learns_held_out:
            self.twin = copy.deepcopy(self.readout)
            self.register_buffer("drawn_held_out", torch.zeros(len(self.numbers)))

    def class_of(self, utterance: Utterance) -> str | None:
        folder = subfolder_of(utterance.id)
        is_class = self.vocabulary["by_folder"] or folder in self.numbers
        return utterance.label or (folder if is_class else None)

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        if not (label := self.class_of(utterance)):
            return Reject("no label: the list gives none")
        if label not in self.numbers:
            raise W2VError(
                f"{utterance.where} has the label {label!r}, which no audio in data= has. Add "
                f"some, or leave it out of validation. {suggest(label, self.numbers)}"
            )
        verdict = super().admit(utterance, samples)
        return Accept(1, croppable=True) if isinstance(verdict, Accept) else verdict

    def known_share(self, utterances: Iterable[Utterance]) -> float:
        assert self.inherited
        known = set(self.inherited["outputs"])
        return float(np.mean([label in known for label in map(self.class_of, utterances) if label]))

    def load_heads(
        self, heads: Mapping[str, Tensor], settings: Mapping[str, Any], vocabulary: Vocabulary
    ) -> list[str]:
        """From the head that was validated, as this run may hold out the same audio again."""
        source = "twin." if "twin.mixing" in heads else "readout."
        start = {
            name.replace(source, head, 1): weight
            for name, weight in heads.items()
            for head in ("readout.", "twin.")
            if name.startswith(source)  # the counts were another corpus's
        }
        return super().load_heads(start, settings, vocabulary)

    @classmethod
    def inference_model(
        cls,
        encoder: Encoder,
        settings: dict[str, Any],
        vocabulary: Vocabulary,
        validation: dict[str, Any],
    ) -> Classifier:
        labels = vocabulary["outputs"]
        readout = PooledReadout(stored_readout(PooledConfig, settings), encoder, len(labels))
        classifier = Classifier(encoder, readout, settings, vocabulary)
        pairs = validation.get("pairs", [])
        classifier.confusions = Counter((labels[label], labels[answer]) for label, answer in pairs)
        return classifier

    # Training

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator) -> Example:
        example = super().prepare(utterance, audio, rng)
        example.extras["label"] = np.array([self.numbers.get(self.class_of(utterance), 0)])
        example.extras["held_out"] = np.array([utterance.id in self.held_out_ids])
        return example

    def encode(self, batch: Batch, frozen: bool, mask: Mask | None = None) -> Tensor:
        waveforms, lengths = self.readout.with_silence(batch.waveforms, batch.lengths)
        return super().encode(replace(batch, waveforms=waveforms, lengths=lengths), frozen, mask)

    def forward(self, batch: Batch, update: int) -> Loss:
        batch = batch if batch.examples else self.dummy_batch(batch)
        features = self.layer_inputs(batch, update)
        logits, labels = self._answer(self.readout, batch, features)
        kept = labels * ~batch.extras["held_out"]
        if self.learns_held_out:
            loss = self._adjusted_loss(logits, labels, self.drawn + self.drawn_held_out)
            twin_logits, _ = self._answer(self.twin, batch, features)
            loss.sum = (loss.sum + self._adjusted_loss(twin_logits, kept, self.drawn).sum) / 2
        else:
            loss = self._adjusted_loss(logits, labels, self.drawn)
        real = features.detach()[:, 0] * kept.sum(1, keepdim=True)
        loss.metrics = {
            "labels": kept.sum(0),
            "held_out_labels": (labels - kept).sum(0),
            "moments": torch.cat([real, real**2], 1).sum(0),
        }
        return loss

    def _adjusted_loss(self, logits: Tensor, labels: Tensor, drawn: Tensor) -> Loss:
        # Logit adjustment (Menon et al., 2021): the head is given each class's frequency, and so
        # does not learn to favour the common ones.
        prior = (drawn + 1) / (drawn + 1).sum()
        # Smoothing towards equal shares would teach it that a rare class is everywhere.
        targets = labels.lerp(labels.sum(1, keepdim=True) * prior, self.config.label_smoothing)
        return _cross_entropy(logits + prior.log(), targets)

    def after_update(self, update: int, sums: Sums) -> None:  # type: ignore[override]
        super().after_update(update)
        self.drawn += self.drawn.new_tensor(sums["labels"])
        if self.learns_held_out:
            self.twin.head.keep_orthonormal()
            self.drawn_held_out += self.drawn.new_tensor(sums["held_out_labels"])
        if self.config.standardise_channels and not self.inherited and update <= _MEASURING_UPDATES:
            seen = self.drawn.sum().clamp(min=1)
            count = float(np.sum(sums["labels"]))
            self.moments += (self.moments.new_tensor(sums["moments"]) - count * self.moments) / seen
            mean, square = self.moments.chunk(2)
            # The last term keeps the variance of the first few examples from being near zero.
            variance = (square - mean**2).clamp(min=0) + square / seen**2
            for readout in (self.readout, self.twin) if self.learns_held_out else (self.readout,):
                readout.set_statistics(mean, variance)

    def _answer(self, readout: PooledReadout, batch: Batch, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the one-hot labels, both [B, classes]. An empty row has no label."""
        (x,), frames = self.masked_views(batch, x, readout)
        hidden, _ = readout.head(x, frames)
        classes = torch.arange(len(self.numbers), device=x.device)
        labels = (batch.extras["label"] == classes) & frames.mask(1)[:, 0]
        return readout.head.output(hidden)[:, 0].float(), labels.float()

    # Validation

    def predict(self, batch: Batch, update: int) -> Predictions:
        examples = batch.examples
        batch = batch if examples else self.dummy_batch(batch)
        readout = self.twin if self.held_out_ids else self.readout
        logits, labels = self._answer(readout, batch, self.layer_inputs(batch, update))
        answers = torch.zeros_like(labels).scatter(1, logits.argmax(1, True), labels.sum(1, True))
        counts = torch.stack([labels, answers, labels * answers]).sum(1)
        keys = (stable_hash(f"{e.utterance.id} {e.utterance.crop_start}") for e in examples)
        outputs = list(map(_Answer, keys, labels.argmax(1).tolist(), logits.cpu().numpy()))
        sums = _cross_entropy(logits, labels).totals() | {"counts": counts}
        return Predictions(sums, [], outputs)

    def summarise(self, sums: Sums) -> dict[str, float]:
        values = {"loss": float(sums["sum"] / sums["count"])}
        return values | (class_scores(*sums["counts"]) if "counts" in sums else {})

    def selection_score(self, values: Row) -> float:
        if self.held_out_ids and not self.config.head.layers:
            return -values["update"]  # a linear twin's best update is luck, and not the head's best
        return 100 * (1 - values["macro_f1"]) + values["loss"]  # the loss breaks the many ties

    @classmethod
    def symptoms(cls, row: Row, patience: int) -> dict[str, bool]:
        """With cached features, which have no rank, reading the audio is all the work there is."""
        return {"slow_data": "rank_c" in row} if "valid_loss" in row else {}

    def thin_outputs(self, outputs: list[_Answer]) -> list[_Answer]:
        most = min(_KEPT_UTTERANCES, _KEPT_LOGITS // len(self.numbers))
        return sorted(outputs, key=lambda answer: answer.key)[:most]

    def summarise_outputs(self, outputs: list[_Answer]) -> dict[str, float]:
        """This also calibrates the head, so that the next checkpoint has its temperature."""
        if not outputs:
            return {}
        logits = torch.from_numpy(np.stack([answer.logits for answer in outputs]))
        labels = torch.tensor([answer.label for answer in outputs])
        # Platt's smoothing. Without it, a validation without errors would make all answers certain.
        doubt = 1 / (len(outputs) + 2)
        losses = [F.cross_entropy(logits / t, labels, label_smoothing=doubt) for t in _TEMPERATURES]
        temperature = _TEMPERATURES[int(np.argmin(losses))]
        self.readout.temperature.fill_(temperature)
        return {"temperature": temperature}

    def pack_outputs(self, outputs: list[_Answer]) -> dict[str, Any]:
        return {"pairs": [[answer.label, int(answer.logits.argmax())] for answer in outputs]}


def class_scores(labels: np.ndarray, answers: np.ndarray, right: np.ndarray) -> dict[str, float]:
    """From three counts for each class. The means are over the classes among the labels."""
    present = labels > 0
    classes = present.sum()
    majority = labels.max() / labels.sum()
    return {
        "accuracy": right.sum() / labels.sum(),
        "macro_f1": (2 * right[present] / (labels + answers)[present]).sum() / classes,
        "majority_accuracy": majority,
        "majority_macro_f1": 2 * majority / (1 + majority) / classes,
        "balanced_error": 100 * (1 - (right[present] / labels[present]).sum() / classes),
        "balanced_error_chance": 100 * (1 - 1 / len(labels)),
    }


def _cross_entropy(logits: Tensor, labels: Tensor) -> Loss:
    return Loss(-(labels * logits.log_softmax(1)).sum(), labels.sum().round().long())
