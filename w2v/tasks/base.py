"""All that the trainer knows of an objective. Updates count from 1."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from w2v.data.batch import Batch, Example, collate
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.models.base import Encoder

Metrics = dict[str, Tensor]  # sums, with the same names and shapes for every batch
Sums = dict[str, np.ndarray]  # the same, added up over micro-batches, ranks and updates
Row = Mapping[str, Any]  # of metrics.jsonl
Vocabulary = dict[str, Any]  # what a task takes from the transcripts, as plain values


@dataclass
class Loss:
    sum: Tensor  # over the batch's real terms
    count: Tensor  # of those terms
    metrics: Metrics = field(default_factory=dict)

    def totals(self) -> Metrics:
        return {"sum": self.sum, "count": self.count, **self.metrics}


class Alarm(NamedTuple):
    advice: str
    lasts: int = 0  # updates for which its symptom must hold


class Display(NamedTuple):
    """How a logged value is shown."""

    title: str  # of its chart in the report; empty: it has none
    line: str = ""  # its format in the log, such as "accuracy {:.1%}"; empty: not there
    headline: bool = False  # also in the report's verdict


class Task(nn.Module, ABC):
    """An objective. It owns its heads, quantiser or teacher, and has its encoder under `model`.

    A subclass takes (config, model), sets both, and writes `admit` and `forward`.
    """

    config: Any
    model: Encoder
    # `admit` looks at nothing but the length, so a huge corpus asks once for each length.
    admits_by_length: ClassVar[bool] = True
    counts_transcripts: ClassVar[bool] = False  # so validation's must not be among them
    keeps_best: ClassVar[bool] = False  # a finished run's folder stands for its best.pt
    length_setting: ClassVar[str] = "loader.crop_seconds"  # what bounds an example's memory
    alarms: ClassVar[dict[str, Alarm]] = {}
    displays: ClassVar[dict[str, Display]] = {}  # by name in metrics.jsonl

    # Data

    @abstractmethod
    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        """How many loss terms this much audio gives, and whether it may be cropped; or why none.

        Asked of the header, then of the decoded samples.
        """

    def prepare(
        self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator
    ) -> Example | Reject:
        """Runs in a loader worker: draws negatives, masks or labels, from `rng` alone.

        `audio` is clean, and begins `utterance.crop_start` samples into the utterance, on a frame
        boundary. An utterance without a path is made up, and so must its labels be.
        """
        return Example(utterance, audio)

    def check_corpus(self, sample: Iterable[tuple[Utterance, int]]) -> None:
        """Before training: raise W2VError if these utterances, with their lengths, lack labels."""

    def inherit(self, settings: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        """For `init_from`, before `build_vocabulary`: that run's task settings and vocabulary."""

    def reads_validation_text(self) -> bool:
        """Whether `build_vocabulary` gets the utterances of `valid=` too."""
        return False

    def build_vocabulary(self, utterances: Iterable[Utterance]) -> Vocabulary:
        """For a task that reads text: run once, on rank 0. Checkpoints keep the result."""
        return {}

    def rebuild_vocabulary(self, stored: Vocabulary, utterances: Iterable[Utterance]) -> Vocabulary:
        """In place of `build_vocabulary` on a resume, which goes on only if this gives `stored`."""
        return self.build_vocabulary(utterances)

    def recount(self, vocabulary: Vocabulary, training: Iterable[Utterance]) -> Vocabulary:
        """With `counts_transcripts`: the same units, counted without what is held out."""
        return vocabulary

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Build what depends on the vocabulary. Run on every rank, before any utterance comes."""

    def dummy_batch(self, empty: Batch) -> Batch:
        """One example without audio, for a `forward` that cannot take a batch of no rows."""
        silence = np.empty(0, np.float32)
        example = self.prepare(Utterance("", ""), silence, np.random.default_rng(0))
        assert isinstance(example, Example), "prepare must not reject a made-up utterance"
        return collate([example]).to(empty.waveforms.device)

    # Learning

    @abstractmethod
    def forward(self, batch: Batch, update: int) -> Loss:
        """Defined and differentiable for every batch, the empty one too.

        It branches on no tensor's value, and changes no state: the trainer replays it after an
        overflow or a lack of memory.
        """

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """The weights that learn, in groups that `group_rate` can give a rate each."""
        groups: dict[str, list[nn.Parameter]] = {"encoder": [], "head": []}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                groups["encoder" if name.startswith("model.") else "head"].append(parameter)
        return groups

    def group_rate(self, group: str, update: int) -> float:
        """A group's learning rate over the schedule's. 0 leaves its weights and moments alone."""
        return 1.0

    def after_update(self, update: int) -> None:
        """Runs on every rank after an optimiser step, without gradients: move a teacher here."""

    def load_heads(
        self, heads: Mapping[str, Tensor], settings: Mapping[str, Any], vocabulary: Vocabulary
    ) -> list[str]:
        """For `init_from`, once the encoder is loaded: take the heads that fit, and name them.

        The arguments are the other run's: its task's own weights, settings and vocabulary.
        """
        shapes = {name: weight.shape for name, weight in heads.items()}
        taken = []
        for head, weights in self.heads().items():
            if all(shapes.get(name) == weight.shape for name, weight in weights.items()):
                self.load_state_dict({name: heads[name] for name in weights}, strict=False)
                taken.append(head)
        return taken

    def heads(self) -> dict[str, dict[str, Tensor]]:
        """The task's own weights, by the attribute that holds them."""
        found: dict[str, dict[str, Tensor]] = {}
        for name, weight in self.state_dict().items():
            found.setdefault(name.partition(".")[0], {})[name] = weight
        found.pop("model", None)
        return found

    # Reporting

    def evaluate(self, batch: Batch, update: int = 1) -> Metrics:
        """Validation's metrics. Override it to add what training does not need."""
        return self(batch, update).totals()

    def summarise(self, sums: Sums) -> dict[str, float]:
        """The values for metrics.jsonl, from `sum`, `count` and the loss's metrics.

        One must be `loss`. With `chance`, the loss of a guess, the trainer notices a stuck run.
        """
        own = [name for name in sums if name not in ("sum", "count") and not np.ndim(sums[name])]
        means = {"loss": sums["sum"]} | {name: sums[name] for name in own}
        return {name: float(total / sums["count"]) for name, total in means.items()}

    def take_samples(self) -> list[dict[str, str]]:
        """A few outputs of the validation that just ended, for people to read."""
        return []

    def take_outputs(self) -> list[Any]:
        """This rank's part of what a checkpoint keeps of the validation that just ended."""
        return []

    def pack_outputs(self, outputs: list[Any]) -> dict[str, Any]:
        """Every rank's, as tensors and plain values."""
        return {}

    def selection_score(self, values: Row) -> float:
        """From a validation's summary. The lowest is `best.pt`, and infinity never is."""
        return values["loss"]

    def validates_start(self) -> bool:
        """Whether validation also runs before the first update."""
        return False

    def is_worse(self, values: Row, start: Row) -> bool:
        """Than the validation before the first update. If so it is no best.pt, at any score."""
        return False

    def is_useless(self, values: Row) -> bool:
        """So far. Its score is then noise, and the run goes on for as long as its loss falls."""
        return False

    def is_waiting(self, update: int) -> bool:
        """Whether more will learn later, so that a lack of progress is no reason to stop."""
        return False

    @classmethod
    def trends(cls, validations: list[Row]) -> dict[str, bool]:
        """Like `symptoms`, from all the rows with a validation so far."""
        return {}

    @classmethod
    def symptoms(cls, row: Row, patience: int) -> dict[str, bool]:
        """Which of `alarms` a logged row shows. One that is left out stays as it was."""
        return {}

    @classmethod
    def has_learnt(cls, rows: list[Row]) -> bool:
        """Whether a run without alarms can be called healthy yet."""
        losses = [row["loss"] for row in rows if row.get("loss") is not None]
        if not losses:
            return False
        last = rows[-1]
        if last.get("chance") is None:
            return losses[-1] < losses[0] - 0.01 * abs(losses[0])
        chance = last.get("valid_chance") or last["chance"]
        return (last.get("valid_loss") or losses[-1]) < 0.99 * chance


def too_short(samples: int, needed: int, needer: str = "the model") -> Reject:
    return Reject(f"too short: {samples} samples at 16 kHz, and {needer} needs {needed}")


def summary_of(task: Task, sums: Sums) -> dict[str, float]:
    """`summarise` as plain floats. A mean of nothing is NaN, which is logged as null."""
    with np.errstate(all="ignore"):
        return {name: float(value) for name, value in task.summarise(sums).items()}
