"""Training a head on an encoder's layers: freezing, LoRA, masks and cached features."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from w2v.data.batch import Batch, Example
from w2v.data.stores.features import StoredFeatures
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.errors import require
from w2v.models.base import Encoder, Mask, evaluating
from w2v.models.lora import attach_adapters
from w2v.models.recogniser import FineTuned, Readout, ReadoutConfig
from w2v.ops.lengths import Lengths
from w2v.registry import TASKS
from w2v.tasks.base import Metrics, Row, Task, Vocabulary, too_short
from w2v.tasks.masks import LAYERDROP_HELP, block_mask, skipped_blocks, span_mask
from w2v.utils.settings import (
    SAMPLE_RATE,
    Config,
    check_choice,
    check_limit,
    check_range,
    check_types,
    flatten,
    free_setting,
    from_dict,
    setting,
)

RECIPES = ("basic", "frozen", "full", "lora")
_MOST_RANK = 1024


@dataclass
class DownstreamConfig(ReadoutConfig):
    recipe: str | None = setting("basic", "what a later run goes on with; recipe= sets it")
    scale_to_labels: bool = setting(
        False, "fit the length, batch, freeze and head's rate to the labels, unless they are given"
    )
    keep_head: bool = free_setting(True, "a recogniser in checkpoint= keeps its head and tokens")
    features: str | None = setting(
        None,
        "a folder from w2v extract, used while the encoder is frozen",
        role="input",
        alias="features",
    )
    unfreeze_after: int | None = setting(
        None, "updates before the encoder learns too; null: never", common=True
    )
    freeze_convolutions: bool = setting(False, "the front end's convolutions never learn")
    lora_rank: int = setting(0, "adapters of this rank learn in the encoder's place; 0: none")
    encoder_lr_ratio: float = setting(0.1, "the encoder's learning rate over optim.lr")
    head_lr_ratio: float = setting(1.0, "the head's learning rate over optim.lr")
    cache: bool = free_setting(True, "keep a frozen encoder's features in the run folder")
    longest_seconds: float = setting(
        40.0, "longer utterances are rejected, as labelled audio is never cropped"
    )
    time_mask_share: float = setting(0.15, "SpecAugment: share of the head's input frames masked")
    time_mask_ms: float = setting(50.0, "length of a hidden span")
    channel_mask_share: float = setting(
        0.2, "SpecAugment: share of the head's input channels masked"
    )
    channel_mask_size: int = setting(4, "width of a hidden band")
    mask_prob: float = setting(0.0, "share of z's frames that spans would hide without overlaps")
    mask_length: int = setting(10, "frames in a masked span")
    mask_channel_prob: float = setting(0.0, "mask_prob for z's channels")
    mask_channel_length: int = setting(64, "channels in a masked span")
    layerdrop: float = setting(0.0, LAYERDROP_HELP)

    def __post_init__(self) -> None:
        if self.recipe:  # null means basic
            check_choice("task", self, "recipe", RECIPES)
        check_range("task", self, "unfreeze_after lora_rank", at_least=0)
        check_limit("task", self, "lora_rank", _MOST_RANK)
        shares = "time_mask_share channel_mask_share mask_prob mask_channel_prob layerdrop"
        check_range("task", self, shares, at_least=0, below=1)
        check_range("task", self, "encoder_lr_ratio head_lr_ratio longest_seconds", above=0)
        sizes = "time_mask_ms channel_mask_size mask_length mask_channel_length"
        check_range("task", self, sizes, above=0)
        require(
            not self.lora_rank or self.unfreeze_after is not None,
            "With task.unfreeze_after=null the adapters would never learn. Use recipe=lora.",
        )
        require(
            not (self.features and self.masks_encoder),
            "This recipe masks inside the encoder, so features= cannot stand in for it. Give "
            "checkpoint= alone, or use recipe=frozen.",
        )

    @property
    def masks_encoder(self) -> bool:
        """If so, even a frozen encoder's output differs in every epoch, and cannot be cached."""
        return bool(self.mask_prob or self.mask_channel_prob or self.layerdrop)


class Predictions(NamedTuple):
    """What validation makes of some utterances."""

    sums: Metrics
    samples: list[dict[str, str]]  # for people to read
    outputs: list[Any]  # for `pack_outputs`


class DownstreamTask(Task):
    """Learns from labels. `w2v finetune` takes these tasks, and `w2v train` takes the others.

    A subclass writes `build_vocabulary`, which names the head's "outputs", and `forward`.
    """

    config: DownstreamConfig
    vocabulary: Vocabulary
    readout: Readout  # `set_vocabulary` builds it, once the number of outputs is known
    stored: StoredFeatures | None = None  # spares a frozen encoder its work
    views: int = 1  # how many differently masked copies of an utterance the head sees
    inherited: Vocabulary | None = None  # if the run keeps a trained head: that head's vocabulary

    admits_by_length = False
    keeps_best = True
    utterances_an_update: ClassVar[int | None] = None  # set it if an utterance has only one label
    output_settings: ClassVar[tuple[str, ...]] = ()  # those that a kept head's outputs depend on

    def __init__(self, config: DownstreamConfig, model: Encoder) -> None:
        super().__init__()
        self.config = config
        self.model = model
        config.check_layers(model)
        model.requires_grad_(config.unfreeze_after is not None and not config.lora_rank)
        if config.freeze_convolutions:
            for module in model.convolutions():
                module.requires_grad_(False)
        self.adapters = attach_adapters(model, config.lora_rank) if config.lora_rank else None

    # Labels

    @classmethod
    def output_names(cls, vocabulary: Vocabulary) -> list[str]:
        """One name for each of the head's outputs."""
        require(
            vocabulary.get("outputs"),
            f"{cls.__name__}.build_vocabulary must return {{'outputs': [NAME, ...]}}.",
        )
        return vocabulary["outputs"]

    def label_text(self, utterance: Utterance) -> str:
        """A sequence of labels, one character each, which the search for a layer tries to read."""
        return ""

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        """One loss term for an utterance that has a frame, and is not too long."""
        limit = self.config.longest_seconds
        if samples < (needed := self.readout.geometry.samples(1)):
            return too_short(samples, needed)
        if (seconds := samples / SAMPLE_RATE) > limit:
            return Reject(f"too long: {seconds:.1f} s, and task.longest_seconds is {limit:g}")
        return Accept(1, croppable=False)

    def reads_validation_text(self) -> bool:
        """Whether `build_vocabulary` gets the utterances of `valid=` too."""
        return False

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.readout = Readout(self.config, self.model, len(self.output_names(vocabulary)))

    @classmethod
    def inference_model(
        cls,
        encoder: Encoder,
        settings: dict[str, Any],
        vocabulary: Vocabulary,
        validation: dict[str, Any],
    ) -> FineTuned:
        """What `w2v.load` gives for a checkpoint of this task, before the heads are loaded.

        Each head has the name that it has in the task.
        """
        outputs = len(cls.output_names(vocabulary))
        readout = Readout(stored_readout(ReadoutConfig, settings), encoder, outputs)
        return FineTuned(encoder, readout, settings, vocabulary)

    # Going on with a trained head

    def can_keep_head(self, settings: Mapping[str, Any], vocabulary: Vocabulary) -> bool:
        """Whether the head of a run with these task settings and this vocabulary suits this run."""
        ours = asdict(self.config)
        same_outputs = all(settings.get(k, ours[k]) == ours[k] for k in self.output_settings)
        same_readout = readout_settings(ours) == readout_settings(settings)
        return bool(vocabulary) and self.config.keep_head and same_outputs and same_readout

    def known_share(self, utterances: Iterable[Utterance]) -> float:
        """The share of these utterances' labels that the inherited head has an output for."""
        return float(self.inherited == self.vocabulary)

    def load_heads(
        self, heads: Mapping[str, Tensor], settings: Mapping[str, Any], vocabulary: Vocabulary
    ) -> list[str]:
        """A kept head's output layers grow by a row for each new output."""
        if not self.inherited:
            return []
        before = self.output_names(vocabulary)
        now = self.output_names(self.vocabulary)
        output_layers = {name: weight for name, weight in heads.items() if "output." in name}
        grown = {name: _extended(weight, before, now) for name, weight in output_layers.items()}
        return super().load_heads({**heads, **grown}, settings, vocabulary)

    # Freezing

    def is_frozen(self, update: int) -> bool:
        return self.config.unfreeze_after is None or update <= self.config.unfreeze_after

    def fixed_weights(self) -> dict[str, nn.Parameter]:
        """The encoder's weights that no update of the run changes."""
        weights = self.model.named_parameters("model")
        return {name: weight for name, weight in weights if not weight.requires_grad}

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = super().parameter_groups()
        if self.adapters:
            adapters = set(self.adapters.parameters())
            groups["encoder"] = list(self.adapters.parameters())
            groups["head"] = [weight for weight in groups["head"] if weight not in adapters]
        return groups

    def group_rate(self, group: str, update: int) -> float:
        if group != "encoder":
            return self.config.head_lr_ratio
        return 0.0 if self.is_frozen(update) else self.config.encoder_lr_ratio

    def after_update(self, update: int) -> None:
        self.readout.head.keep_orthonormal()
        if self.stored and not self.is_frozen(update):
            self.stored.retire()

    # From audio to the head's input

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator) -> Example:
        frames = self.readout.input_geometry.frames(len(audio))
        extras = {"features": self._stored_features(utterance, audio, frames)}
        for view in range(self.views):
            extras |= self._head_masks(rng, frames, view)
        if self.config.masks_encoder:
            extras |= self._encoder_masks(rng, len(audio))
        return Example(utterance, audio, extras)

    def encode(self, batch: Batch, frozen: bool, mask: Mask | None = None) -> Tensor:
        """[B, T, C]: the chosen layers. With a mask, even a frozen encoder has its dropout."""
        with contextlib.ExitStack() as modes:
            if frozen:
                modes.enter_context(torch.no_grad())
            if frozen and not mask:
                modes.enter_context(evaluating(self.model))
            features = self.model(batch.waveforms, batch.lengths, mask, self.readout.layers)
            return self.readout.gather(features, batch.lengths)

    def head_inputs(self, batch: Batch, update: int) -> tuple[list[Tensor], Lengths]:
        """[B, T, C] for each masked view, and their lengths. Validation has one, unmasked."""
        return self.masked_views(batch, self.layer_inputs(batch, update))

    def layer_inputs(self, batch: Batch, update: int) -> Tensor:
        """What `encode` gives, from the cache if that has it."""
        extras = batch.extras
        frozen = self.is_frozen(update)
        if self.training and self.config.masks_encoder:
            skipped = skipped_blocks(self.model, self.config.layerdrop)
            mask = Mask(extras["z_frames"], None, extras["z_channels"], skipped)
            return self.encode(batch, frozen, mask)
        if frozen and all(len(example.extras["features"]) for example in batch.examples):
            frames = self.readout.input_geometry.frames(batch.waveforms.shape[1])
            return batch.extra("features", frames)
        return self.encode(batch, frozen)

    def masked_views(
        self, batch: Batch, x: Tensor, readout: Readout | None = None
    ) -> tuple[list[Tensor], Lengths]:
        extras = batch.extras
        x, lengths = (readout or self.readout).head_input(x, batch.waveforms, batch.lengths)
        if not self.training:
            return [x], lengths
        masks = [
            Mask(extras[f"time_mask{view}"], extras[f"channel_mask{view}"])
            for view in range(self.views)
        ]
        return [mask.zero(x) for mask in masks], lengths

    def compile(self, **options: Any) -> None:  # type: ignore[override]
        """Only the networks, because a criterion's loops would tie a graph to one batch."""
        if self.config.layerdrop:
            self.model.compile_blocks(**options)
        else:
            self.model.compile(**options)
        self.readout.head.compile(**options)

    def _head_masks(self, rng: np.random.Generator, frames: int, view: int) -> dict[str, Any]:
        config = self.config
        width = self.readout.width
        span = round(config.time_mask_ms / 1000 * SAMPLE_RATE / self.readout.input_geometry.stride)
        # Each share varies by half of itself, so that some examples are only lightly masked.
        shares = rng.uniform(0.5, 1.5, 2) * (config.time_mask_share, config.channel_mask_share)
        in_time, in_channels = (shares * (frames, width)).astype(int)
        return {
            f"time_mask{view}": block_mask(rng, frames, in_time, max(1, span)),
            f"channel_mask{view}": block_mask(rng, width, in_channels, config.channel_mask_size),
        }

    def _encoder_masks(self, rng: np.random.Generator, samples: int) -> dict[str, np.ndarray]:
        config = self.config
        frames = self.model.geometry.frames(samples)
        width = self.model.layer_widths()["z"]
        in_time = span_mask(rng, frames, config.mask_prob, config.mask_length)
        in_channels = span_mask(rng, width, config.mask_channel_prob, config.mask_channel_length)
        return {"z_frames": in_time, "z_channels": in_channels}

    def _stored_features(self, utterance: Utterance, audio: np.ndarray, frames: int) -> np.ndarray:
        """[frames, C], or no rows if none of that shape are stored. The encoder then runs."""
        width = self.readout.layer_width
        stored = self.stored.read(utterance, audio) if self.stored else None
        if stored is None or stored.ndim != 2 or len(stored) != frames or stored.shape[1] < width:
            return np.empty((0, width), np.float32)
        return np.asarray(stored[:, :width], np.float32)  # without any appended log-mel

    # Validation

    def predict(self, batch: Batch, update: int) -> Predictions:
        """Validation's sums, with what the model made of each utterance."""
        return Predictions(self(batch, update).totals(), [], [])

    def evaluate(self, batch: Batch, update: int = 1) -> Metrics:
        return self.predict(batch, update).sums

    def thin_outputs(self, outputs: list[Any]) -> list[Any]:
        """Those worth keeping, whatever their order. It bounds the memory of a validation."""
        return []

    def summarise_outputs(self, outputs: list[Any]) -> dict[str, float]:
        """Further values for validation, from the thinned outputs of all ranks."""
        return {}

    def pack_outputs(self, outputs: list[Any]) -> dict[str, Any]:
        """Thinned outputs, as the tensors and plain values that `inference_model` gets."""
        return {}

    def validates_start(self) -> bool:
        return True

    def is_worse(self, values: Row, start: Row) -> bool:
        """Whether a validation is worse than the first one. If so, it never becomes best.pt."""
        return False

    @classmethod
    def trends(cls, validations: list[Row]) -> dict[str, bool]:
        """Like `symptoms`, but from all the rows with a validation so far."""
        return {}


def is_downstream(task_name: str) -> bool:
    """Whether a run of this task is fine-tuning. False for a task that is not registered."""
    return task_name in TASKS and issubclass(TASKS[task_name].module, DownstreamTask)


def stored_readout(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    """A readout's config, from all the settings of a stored task."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    values = {name: settings[name] for name in names if name in settings}
    check_types(kind, values, "task")
    return from_dict(kind, values)


def readout_settings(task: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, those of a task's settings that give its head's weights their meaning."""
    given = flatten(task)
    defaults = flatten(asdict(ReadoutConfig()))
    readout = {key: given.get(key, default) for key, default in defaults.items()}
    # A linear head has no layers for the other head.* settings to shape.
    ignored = "head.dropout" if readout["head.layers"] else "head."
    shaping = {key: value for key, value in readout.items() if not key.startswith(ignored)}
    return shaping | {"head.layers": readout["head.layers"], "name": given.get("name")}


def _extended(weight: Tensor, before: list[str], now: list[str]) -> Tensor:
    """An output layer's weight or bias, with a row for each name of `now`.

    A new row is the mean of the others, so it never scores highest until it has learnt.
    """
    rows: dict[str, deque[int]] = defaultdict(deque)  # a converted vocabulary may repeat a name
    for row, name in enumerate(before):
        rows[name].append(row)
    order = [rows[name].popleft() if rows[name] else len(before) for name in now]
    return torch.cat([weight, weight.mean(0, keepdim=True)])[order]
