"""What the tasks that learn from transcripts share: the front end, masking and freezing."""

import contextlib
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from w2v.data.batch import Batch, Example
from w2v.data.index import stable_hash
from w2v.data.stores.readers import StoredFeatures
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.decoding.beam_search import UNKNOWN_SCORE
from w2v.errors import W2VError, require
from w2v.models.asr.recogniser import Readout, Recogniser, ValidationScores
from w2v.models.base import Encoder, Mask, evaluating
from w2v.models.lora import attach_adapters
from w2v.ops.lengths import Lengths
from w2v.registry import TASKS
from w2v.tasks.asr import alarms
from w2v.tasks.asr.config import FinetuningConfig
from w2v.tasks.asr.inheritance import KNOWN_SHARE, extended_rows, same_readout
from w2v.tasks.base import Display, Loss, Metrics, Row, Sums, Task, Vocabulary, too_short
from w2v.tasks.masks import block_mask, skipped_blocks, span_mask
from w2v.text.error_rates import Errors
from w2v.text.lexicon import Lexicon, by_word, read_entries, read_lexicon
from w2v.text.normalise import Normaliser
from w2v.text.tokens import Span, is_by_letters
from w2v.text.transcripts import TranscriptStats
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import muted
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

Search = Callable[[np.ndarray, float, float], list[Span]]  # logits, LM weight, word score
_SAMPLES_SHOWN = 3
_TUNING_SECONDS = 600
_TUNING_LOGITS = 1 << 22  # 8 MiB in a checkpoint


class SearchOptions(NamedTuple):
    lexicon: str | None = None
    lm: str | None = None
    beam: int = 100
    sweeps: bool = False  # several weights will be tried
    encoding: str | None = None
    unknown_score: float | None = UNKNOWN_SCORE
    offsets: np.ndarray | float = 0.0  # CTC: added to each frame's logits

    def read_lexicon(self, normalise: Normaliser) -> Lexicon:
        return read_lexicon(self.lexicon, self.encoding, normalise) if self.lexicon else {}


class SearchDefaults(NamedTuple):
    lm_weight: float = 1.0  # where tuning starts, if there is a validation set to tune on
    beam: int = 100
    prior_weight: float = 0.0


class FinetuningTask(Task):
    """Trains a recogniser. `w2v finetune` takes these tasks, and `w2v train` the others."""

    config: FinetuningConfig
    readout: Readout  # `set_vocabulary` builds it, once the number of outputs is known
    stored: StoredFeatures | None = None  # spares a frozen encoder its work
    views: int = 1  # of each utterance in an update, with a mask each
    inherited: Vocabulary | None = None  # that of the recogniser which the run goes on from

    admits_by_length = False
    keeps_best = True
    length_setting = "task.longest_seconds"
    lm_weights: ClassVar[tuple[float, ...]] = (0.5, 1.0, 1.5)  # what tuning chooses among
    word_scores: ClassVar[tuple[float, ...]] = (0.0,)
    output_settings: ClassVar[tuple[str, ...]] = ()  # those that a kept head's outputs depend on
    default_layer: ClassVar[str] = "c"  # what `w2v extract` takes from such a recogniser
    alarms: ClassVar = alarms.ALARMS
    displays: ClassVar = {
        "valid_wer": Display("Word error rate (%)", "WER {:.2f}", headline=True),
        "valid_cer": Display("Character error rate (%)", "CER {:.2f}", headline=True),
        "valid_ter": Display("Token error rate (%)"),
        "valid_characters": Display(""),
        "valid_blank_share": Display("Share of blanks", "blanks {:.0%}"),
    }

    def __init__(self, config: FinetuningConfig, model: Encoder) -> None:
        super().__init__()
        self.config = config
        self.model = model
        config.check_layers(model)
        model.requires_grad_(config.unfreeze_after is not None and not config.lora_rank)
        for module in model.convolutions() if config.freeze_convolutions else []:
            module.requires_grad_(False)
        self.adapters = attach_adapters(model, config.lora_rank) if config.lora_rank else None
        self.normalise = Normaliser.from_setting(config.normalise)  # until there is a vocabulary
        self._samples: list[dict[str, str]] = []
        self._outputs: dict[int, tuple[np.ndarray, str]] = {}  # logits and text, by a hash

    @classmethod
    @abstractmethod
    def decoder(cls, vocabulary: Vocabulary, options: SearchOptions) -> Search:
        """From logits to words, for a recogniser that this task trained."""

    @classmethod
    def search_defaults(cls, recogniser: Recogniser) -> SearchDefaults:
        return SearchDefaults()

    @classmethod
    def export_graph(cls, vocabulary: Vocabulary, out: Path) -> None:
        raise W2VError("format=fst writes the denominator graph of a task=lfmmi run. Give one.")

    @abstractmethod
    def output_names(self, vocabulary: Vocabulary) -> list[str]:
        """One for each of the head's outputs."""

    @classmethod
    def token_names(cls, vocabulary: Vocabulary) -> list[str]:
        """The tokens or phones of a vocabulary of this task's, for `w2v check` to compare."""
        return []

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
        if not (words := self.normalise.words(utterance.text)):
            return Reject("no transcript: the list gives no text for it")
        if isinstance(needed := self.fewest_frames(words), Reject):
            return needed
        geometry = self.readout.geometry
        limit = self.config.longest_seconds
        if geometry.frames(samples) < needed:
            return too_short(samples, geometry.samples(needed), "its transcript")
        if samples > limit * SAMPLE_RATE:
            seconds = samples / SAMPLE_RATE
            return Reject(f"too long: {seconds:.1f} s, and task.longest_seconds is {limit:g}")
        return Accept(self.terms(geometry.frames(samples)), croppable=False)

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator) -> Example:
        frames = self.readout.input_geometry.frames(len(audio))
        extras = {"features": self._stored_features(utterance, audio, frames)}
        for view in range(self.views):
            extras |= self._head_masks(rng, frames, view)
        if self.config.masks_encoder:
            extras |= self._encoder_masks(rng, len(audio))
        usable = isinstance(self.admit(utterance, len(audio)), Accept)
        labels = self.labels(self.normalise.words(utterance.text)) if usable else None
        return Example(utterance, audio, extras, labels)

    def forward(self, batch: Batch, update: int) -> Loss:
        return self.run_views(batch, update)[0][0]

    def evaluate(self, batch: Batch, update: int = 1) -> Metrics:
        loss, logits = self.run_views(batch, update)[0]
        rows = zip(logits.float().cpu().numpy(), batch.examples, strict=False)
        real = [row[: self.readout.geometry.frames(len(example.audio))] for row, example in rows]
        counts = self.count_errors(list(batch.examples), real)
        self._keep_outputs(batch.examples, real)
        found = {name: torch.tensor(count, device=logits.device) for name, count in counts.items()}
        return loss.totals() | found

    def count_words(self, examples: list[Example], hypotheses: list[list[str]]) -> dict[str, int]:
        errors = Errors()
        characters = Errors()
        for example, hypothesis in zip(examples, hypotheses, strict=True):
            reference = self.normalise.words(example.utterance.text)
            found = self.normalise.words(" ".join(hypothesis))
            errors.add(reference, found)
            characters.add(" ".join(reference), " ".join(found))
            if len(self._samples) < _SAMPLES_SHOWN:
                pair = {"reference": " ".join(reference), "hypothesis": " ".join(hypothesis)}
                self._samples.append(pair)
        return {
            "word_errors": errors.count,
            "words": errors.length,
            "character_errors": characters.count,
            "characters": characters.length,
        }

    def error_rates(self, sums: Sums) -> dict[str, Any]:
        """For `summarise`, from the counts of `count_words`. Training has none."""
        if "words" not in sums:
            return {}
        return {
            "wer": 100 * sums["word_errors"] / sums["words"],
            "cer": 100 * sums["character_errors"] / sums["characters"],
            "characters": sums["characters"],
        }

    def take_samples(self) -> list[dict[str, str]]:
        samples, self._samples = self._samples, []
        return samples

    def take_outputs(self) -> list[Any]:
        outputs, self._outputs = self._outputs, {}
        return list(outputs.items())

    def pack_outputs(self, outputs: list[Any]) -> dict[str, Any]:
        if not (kept := list(self._first_outputs(dict(outputs)).values())):
            return {}
        logits = torch.from_numpy(np.concatenate([row for row, _ in kept]))
        return vars(ValidationScores(logits, [len(row) for row, _ in kept], [t for _, t in kept]))

    def selection_score(self, values: Row) -> float:
        """By errors, and by the loss only among equals.

        A recipe counts characters too: they are steadier, and some scripts have no spaces.
        """
        if "wer" not in values:
            return values["loss"]
        errors = values["wer"] / 4 + values["cer"] if self.config.recipe else values["wer"]
        return errors + 1e-3 * values["loss"]

    def validates_start(self) -> bool:
        return bool(self.config.recipe) or KNOWN_SHARE in self.vocabulary

    def is_worse(self, values: Row, start: Row) -> bool:
        return "wer" in start and start["wer"] < min(values["wer"], alarms.USELESS_WER)

    def is_useless(self, values: Row) -> bool:
        return values.get("cer", 0) >= alarms.USELESS_CER and values["wer"] >= alarms.USELESS_WER

    @classmethod
    def symptoms(cls, row: Row, patience: int) -> dict[str, bool]:
        return alarms.symptoms(row, patience)

    @classmethod
    def trends(cls, validations: list[Row]) -> dict[str, bool]:
        return alarms.trends(validations)

    @classmethod
    def has_learnt(cls, rows: list[Row]) -> bool:
        rates = [r["valid_wer"] for r in rows if r["update"] and r.get("valid_wer") is not None]
        return min(rates) < alarms.USELESS_WER if rates else super().has_learnt(rows)

    def is_frozen(self, update: int) -> bool:
        return self.config.unfreeze_after is None or update <= self.config.unfreeze_after

    def is_waiting(self, update: int) -> bool:
        return self.config.unfreeze_after is not None and self.is_frozen(update)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = super().parameter_groups()
        if self.adapters:
            adapters = set(self.adapters.parameters())
            groups["encoder"] = list(self.adapters.parameters())
            groups["head"] = [weight for weight in groups["head"] if weight not in adapters]
        return groups

    def heads(self) -> dict[str, dict[str, Tensor]]:
        """Adapters are none: a checkpoint's are merged into its encoder as it is loaded."""
        return {name: weights for name, weights in super().heads().items() if name != "adapters"}

    def group_rate(self, group: str, update: int) -> float:
        if group != "encoder":
            return self.config.head_lr_ratio
        return 0.0 if self.is_frozen(update) else self.config.encoder_lr_ratio

    def after_update(self, update: int) -> None:
        self.readout.head.keep_orthonormal()
        if self.stored and not self.is_frozen(update):
            self.stored.retire()

    def inherit(self, settings: Mapping[str, Any], vocabulary: Vocabulary) -> None:
        ours = asdict(self.config)
        fits = all(settings.get(key, ours[key]) == ours[key] for key in self.output_settings)
        if vocabulary and self.config.keep_head and fits and same_readout(ours, settings):
            self.inherited = vocabulary

    def load_heads(
        self, heads: Mapping[str, Tensor], settings: Mapping[str, Any], vocabulary: Vocabulary
    ) -> list[str]:
        """Only where the vocabulary was inherited. The output layers grow by its new units."""
        if KNOWN_SHARE not in self.vocabulary:
            return []
        before, now = self.output_names(vocabulary), self.output_names(self.vocabulary)
        grown = {n: extended_rows(w, before, now) for n, w in heads.items() if "output." in n}
        return super().load_heads({**heads, **grown}, settings, vocabulary)

    def read_text(
        self,
        utterances: Iterable[Utterance],
        tokens: list[str] | None = None,
        separator: str = "",
        inherited_lexicon: Lexicon | None = None,
    ) -> tuple[TranscriptStats, Lexicon]:
        """The transcripts and the lexicon, in one normalisation that keeps the tokens apart."""
        config = self.config
        entries = read_entries(config.lexicon, config.encoding) if config.lexicon else []
        lexicon = by_word(entries, self.normalise) or inherited_lexicon or {}
        letters = tokens or [token for entry in entries for token in entry.spelling]
        normalise = self.normalise
        if is_by_letters(lexicon, separator):  # phones are not text, and are never normalised
            normalise = normalise.keeping(set(letters) - {separator})
        if entries:
            lexicon = (inherited_lexicon or {}) | by_word(entries, normalise)
        stats = TranscriptStats.of(utterances, normalise)
        logger.info(str(normalise))
        for doubt in stats.doubts():
            logger.warning(doubt)
        return stats, lexicon

    def rebuild_vocabulary(self, stored: Vocabulary, utterances: Iterable[Utterance]) -> Vocabulary:
        before = Normaliser.of(stored)
        if self.config.normalise is None:
            self.normalise = Normaliser(before.steps)
        require(  # the tokens may have brought in Turkish case
            set(self.normalise.steps) in ({*before.steps}, {*before.steps} - {"turkish"}),
            f"This run began with normalise={before.name}. Give that to resume it, or give a new "
            "run_dir= and init_from= this one.",
        )
        if KNOWN_SHARE not in stored:
            return self.build_vocabulary(utterances)
        self.inherited = stored
        with muted():  # it would call every unit a known one
            return self.build_vocabulary(utterances) | {KNOWN_SHARE: stored[KNOWN_SHARE]}

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """A subclass goes on to build `readout`."""
        self.vocabulary = vocabulary
        self.normalise = Normaliser.of(vocabulary)

    def compile(self, **options: Any) -> None:  # type: ignore[override]
        """The networks alone. A criterion's loops would tie a graph to one batch's transcripts."""
        if self.config.layerdrop:
            self.model.compile_blocks(**options)
        else:
            self.model.compile(**options)
        self.readout.head.compile(**options)

    def encode(self, batch: Batch, frozen: bool, mask: Mask | None = None) -> Tensor:
        """[B, T, C]: what the head reads. With a mask, even a frozen encoder has its dropout."""
        with contextlib.ExitStack() as modes:
            if frozen:
                modes.enter_context(torch.no_grad())
            if frozen and not mask:
                modes.enter_context(evaluating(self.model))
            features = self.model(batch.waveforms, batch.lengths, mask, self.config.layers)
            return self.readout.mix(features.layers)

    def run_views(self, batch: Batch, update: int) -> list[tuple[Loss, Tensor]]:
        """What `criterion` gives for each masked view of the head's input; in validation, one."""
        if not batch.examples:
            batch = self.dummy_batch(batch)
        frozen = self.is_frozen(update)
        if self.training and self.config.masks_encoder:
            skipped = skipped_blocks(self.model, self.config.layerdrop)
            frames, channels = batch.extras["z_frames"], batch.extras["z_channels"]
            x = self.encode(batch, frozen, Mask(frames, None, channels, skipped))
        elif frozen and all(len(example.extras["features"]) for example in batch.examples):
            x = batch.extra(
                "features", self.readout.input_geometry.frames(batch.waveforms.shape[1])
            )
        else:
            x = self.encode(batch, frozen)
        x, lengths = self.readout.head_input(x, batch.waveforms, batch.lengths)
        views = [x]
        if self.training:
            views = [
                Mask(batch.extras[f"time_mask{n}"], batch.extras[f"channel_mask{n}"]).zero(x)
                for n in range(self.views)
            ]
        outputs = (self.readout.head(view, lengths) for view in views)
        return [self.criterion(hidden, frames, batch) for hidden, frames in outputs]

    def _head_masks(self, rng: np.random.Generator, frames: int, view: int) -> dict[str, Any]:
        config = self.config
        width = self.readout.width
        span = round(config.time_mask_ms / 1000 * SAMPLE_RATE / self.readout.input_geometry.stride)
        # Half the share on either side of it, so that some examples are nearly clean.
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
        return {
            "z_frames": span_mask(rng, frames, config.mask_prob, config.mask_length),
            "z_channels": span_mask(
                rng, width, config.mask_channel_prob, config.mask_channel_length
            ),
        }

    def _keep_outputs(self, examples: Iterable[Example], logits: list[np.ndarray]) -> None:
        for example, row in zip(examples, logits, strict=True):
            utterance = example.utterance
            key = stable_hash(f"{utterance.id} {utterance.text}")
            self._outputs[key] = row.clip(-6e4, 6e4).astype(np.float16), utterance.text or ""
        self._outputs = self._first_outputs(self._outputs)

    def _first_outputs(self, outputs: dict[int, Any]) -> dict[int, Any]:
        """As many as tuning needs, by ascending key."""
        by_time = _TUNING_SECONDS * SAMPLE_RATE // self.readout.geometry.stride
        most = min(by_time, _TUNING_LOGITS // self.readout.head.outputs)
        keys = sorted(outputs)
        frames = np.cumsum([len(outputs[key][0]) for key in keys])
        return {key: outputs[key] for key in keys[: frames.searchsorted(most, "right")]}

    def _stored_features(self, utterance: Utterance, audio: np.ndarray, frames: int) -> np.ndarray:
        """Empty where there are none that fit, and the encoder then runs."""
        width = self.readout.layer_width
        found = self.stored.read(utterance, audio) if self.stored else None
        if found is None or found.ndim != 2 or len(found) != frames or found.shape[1] < width:
            return np.empty((0, width), np.float32)
        return np.asarray(found[:, :width], np.float32)  # without any appended log-mel


def task_of(recogniser: Recogniser) -> type[FinetuningTask]:
    """The task that trained a recogniser, which knows what its outputs mean."""
    return TASKS.find(recogniser.task_settings["name"]).module
