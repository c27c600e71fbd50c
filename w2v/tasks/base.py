"""All that the trainer knows of an objective. Updates count from 1."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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

_CLEARLY_LOWER = 0.8  # times chance. Letters at random have a CER of about 80.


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
    is_fatal: bool = False  # a run that ends with it has failed


class Display(NamedTuple):
    """How a logged value is shown."""

    title: str  # of its chart in the report; empty: it has none
    line: str = ""  # its format in the log, such as "accuracy {:.1%}"; empty: not there
    headline: bool = False  # also in the run's verdict


class Task(nn.Module, ABC):
    """An objective. It owns its heads, quantiser or teacher, and has its encoder under `model`.

    A subclass takes (config, model), sets both, and writes `admit` and `forward`.
    """

    config: Any
    model: Encoder
    last_update: int = 1  # the run's; it is set before training, for schedules that need it
    # It trains on the held-out rows too, and so must keep them from whatever it validates.
    learns_held_out: bool = False
    held_out_ids: frozenset[str] = frozenset()  # of those rows; it is set before training
    # `admit` reads only the length, so it is asked once for each length and not for each row.
    admits_by_length: ClassVar[bool] = True
    spares_untranscribed = False  # the run has another use for them, so they count as no loss
    counts_transcripts: ClassVar[bool] = False  # its vocabulary has statistics; see `recount`
    keeps_best: ClassVar[bool] = False  # a finished run's folder stands for its best.pt
    # With a teacher, the loss may rise in a good run, so losses of two updates are not compared.
    has_moving_targets: ClassVar[bool] = False
    # By name in `summarise`: a value under its floor is a sign of collapse, besides a low rank.
    collapse_floors: ClassVar[dict[str, float]] = {}
    # The name of a validation's error rate, in per cent, that the run is judged by. Validation may
    # add NAME_chance: the rate of answers that ignore the audio.
    error_rate: ClassVar[str | None] = None
    alarms: ClassVar[dict[str, Alarm]] = {  # these hold for a subclass that lists others, too
        "collapse": Alarm(
            "The features hardly differ from frame to frame, or the task's targets or codes have "
            "become alike. Lower optim.lr or lengthen optim.warmup_updates, let a teacher move "
            "more slowly, and start from an earlier checkpoint.",
            lasts=100,
            is_fatal=True,
        )
    }
    displays: ClassVar[dict[str, Display]] = {}  # by name in metrics.jsonl

    # Data

    @abstractmethod
    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        """How many loss terms this much audio gives, and whether it may be cropped; or why none.

        It is asked twice: with the length in the file's header, and with the decoded length.
        """

    def prepare(
        self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator
    ) -> Example | Reject:
        """Runs in a loader worker: draws negatives, masks or labels, from `rng` alone.

        `audio` is clean, and begins `utterance.crop_start` samples into the utterance, on a frame
        boundary. An utterance without a path is made up, so make up its labels too.
        """
        return Example(utterance, audio)

    def class_of(self, utterance: Utterance) -> str | None:
        """For a task with classes. Each is then both trained on and held out, if it can be."""
        return None

    def check_corpus(self, sample: Iterable[tuple[Utterance, int]]) -> None:
        """Before training: raise W2VError if these utterances, with their lengths, lack labels."""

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
        """Runs on every rank after an optimiser step, without gradients: move a teacher here.

        An override with a parameter named `sums` also gets the update's sums over all ranks.
        """

    def load_heads(
        self, heads: Mapping[str, Tensor], settings: Mapping[str, Any], vocabulary: Vocabulary
    ) -> list[str]:
        """For `init_from`, once the encoder is loaded: take the heads that fit, and name them.

        The arguments are the other run's: its task's own weights, settings and vocabulary.
        """
        shapes = {name: weight.shape for name, weight in heads.items()}
        taken = []
        for head, weights in heads_of(self).items():
            if all(shapes.get(name) == weight.shape for name, weight in weights.items()):
                self.load_state_dict({name: heads[name] for name in weights}, strict=False)
                taken.append(head)
        return taken

    # Reporting

    def evaluate(self, batch: Batch, update: int = 1) -> Metrics:
        """Validation's metrics. Override it to add what training does not need."""
        return self(batch, update).totals()

    def summarise(self, sums: Sums) -> dict[str, float]:
        """The values for metrics.jsonl, from `sum`, `count` and the loss's metrics.

        One must be `loss`. With `chance`, the loss of a guess, the trainer notices a stuck run.
        """
        metrics = {name: total for name, total in sums.items() if name not in ("sum", "count")}
        scalars = {name: total for name, total in metrics.items() if not np.ndim(total)}
        means = {"loss": sums["sum"]} | scalars
        return {name: float(total / sums["count"]) for name, total in means.items()}

    def selection_score(self, values: Row) -> float:
        """From all that a validation measured. The lowest finite score becomes best.pt."""
        if self.has_moving_targets and values["loss"] < values.get("chance", math.inf):
            return -values["update"]  # the latest
        return values["loss"]

    def validates_start(self) -> bool:
        """Whether validation also runs before the first update."""
        return False

    def is_useless(self, values: Row) -> bool:
        """Whether the score is still noise. If so, the run goes on while its loss falls."""
        return is_at_chance(self.error_rate, values)

    @classmethod
    def prefers_best(cls, alarms: Collection[str]) -> bool:
        """Whether the folder of a run that ends with these alarms stands for its best.pt."""
        return cls.keeps_best

    @classmethod
    def symptoms(cls, row: Row, patience: int) -> dict[str, bool]:
        """Which of `alarms` a logged row shows. One that is left out stays as it was."""
        return {}


def heads_of(task: Task) -> dict[str, dict[str, Tensor]]:
    """The task's weights outside its encoder, by the attribute that holds them."""
    heads: dict[str, dict[str, Tensor]] = {}
    for name, weight in task.state_dict().items():
        heads.setdefault(name.partition(".")[0], {})[name] = weight
    heads.pop("model", None)
    return heads


def untrained_heads(task: Task, loaded: list[str]) -> list[str]:
    """The heads that are still random after `load_heads`. Adapters count as the encoder's."""
    of_encoder = set(task.parameter_groups().get("encoder", []))
    names = (name for name, weight in task.named_parameters() if weight not in of_encoder)
    heads = dict.fromkeys(name.partition(".")[0] for name in names)
    return [head for head in heads if head != "model" and head not in loaded]


def call_after_update(task: Task, update: int, sums: Sums) -> None:
    """The sums are passed only to a task whose `after_update` has a parameter for them."""
    after_update: Callable[..., None] = task.after_update
    if "sums" in inspect.signature(after_update).parameters:
        after_update(update, sums=sums)
    else:
        after_update(update)


def is_waiting(task: Task, update: int, last_update: int) -> bool:
    """Whether some weights are frozen at this update, and will learn by the end of the run."""
    groups = (name for name, weights in task.parameter_groups().items() if weights)
    return any(task.group_rate(g, last_update) and not task.group_rate(g, update) for g in groups)


def is_at_chance(error_rate: str | None, values: Row) -> bool:
    """Whether the named error rate is measured, and is not clearly lower than that of guessing."""
    if not error_rate or values.get(error_rate) is None:
        return False
    chance = values.get(f"{error_rate}_chance") or 100
    return values[error_rate] > _CLEARLY_LOWER * min(100, chance)


def loss_has_fallen(rows: Sequence[Row]) -> bool:
    """Whether the logged loss is below chance, or below its first value if chance is unknown."""
    trained = [row for row in rows if row.get("loss") is not None]
    if not trained:
        return False
    level = trained[-1].get("chance") or trained[0]["loss"]
    return trained[-1]["loss"] < level - 0.01 * abs(level)


def too_short(samples: int, needed: int, needer: str = "the model") -> Reject:
    return Reject(f"too short: {samples} samples at 16 kHz, and {needer} needs {needed}")


def summary_of(task: Task, sums: Sums) -> dict[str, float]:
    """`summarise` as plain floats. A mean of nothing is NaN, which is logged as null."""
    with np.errstate(all="ignore"):
        return {name: float(value) for name, value in task.summarise(sums).items()}
