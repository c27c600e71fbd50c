"""What the tasks that learn from transcripts share: the front end, masking and freezing."""

import contextlib
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, Example
from w2v.data.stores.readers import StoredFeatures
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.decoding.beam_search import UNKNOWN_SCORE
from w2v.errors import W2VError, require
from w2v.models.asr.recogniser import Readout, ReadoutConfig, Recogniser
from w2v.models.base import Encoder, Mask, evaluating
from w2v.ops.lengths import Lengths
from w2v.registry import TASKS
from w2v.tasks.base import Alarm, Display, Loss, Metrics, Row, Task, Vocabulary, too_short
from w2v.tasks.masks import block_mask
from w2v.text.error_rates import Errors
from w2v.text.lexicon import Lexicon, by_word, read_entries, read_lexicon
from w2v.text.normalise import NORMALISE_HELP, Normaliser
from w2v.text.tokens import Span, is_by_letters
from w2v.text.transcripts import TranscriptStats
from w2v.utils.heartbeat import heartbeat
from w2v.utils.lines import check_encoding
from w2v.utils.settings import SAMPLE_RATE, check_range, setting

logger = logging.getLogger(__name__)

Search = Callable[[np.ndarray, float, float], list[Span]]  # logits, LM weight, word score
_SAMPLES_SHOWN = 3
_USELESS_WER = 95


class SearchOptions(NamedTuple):
    lexicon: str | None = None
    lm: str | None = None
    beam: int = 100
    sweeps: bool = False  # several weights will be tried
    encoding: str | None = None
    unknown_score: float | None = UNKNOWN_SCORE

    def read_lexicon(self, normalise: Normaliser) -> Lexicon:
        return read_lexicon(self.lexicon, self.encoding, normalise) if self.lexicon else {}


@dataclass
class FinetuningConfig(ReadoutConfig):
    lexicon: str | None = setting(None, "a file of words and their spellings")
    normalise: Any = setting(None, NORMALISE_HELP)
    encoding: str | None = setting(None, "the code page of tokens and lexicon; null: encoding=")
    features: str | None = setting(
        None, "a folder from w2v extract, used while the encoder is frozen"
    )
    unfreeze_after: int | None = setting(
        None, "updates before the encoder learns too; null: never", common=True
    )
    encoder_lr_ratio: float = setting(0.1, "the encoder's learning rate over optim.lr")
    cache: bool = setting(True, "keep a frozen encoder's features in the run folder")
    longest_seconds: float = setting(
        40.0, "longer utterances are rejected, as labelled audio is never cropped"
    )
    time_mask_share: float = setting(0.15, "share of the head's input frames hidden in training")
    time_mask_ms: float = setting(50.0, "length of a hidden span")
    channel_mask_share: float = setting(
        0.2, "share of the head's input channels hidden in training"
    )
    channel_mask_size: int = setting(4, "width of a hidden band")

    def __post_init__(self) -> None:
        Normaliser.from_setting(self.normalise)
        check_encoding(self.encoding)
        check_range("task", self, "unfreeze_after", at_least=0)
        check_range("task", self, "time_mask_share channel_mask_share", at_least=0, below=1)
        positive = "encoder_lr_ratio longest_seconds time_mask_ms channel_mask_size"
        check_range("task", self, positive, above=0)


class FinetuningTask(Task):
    """Trains a recogniser. `w2v finetune` takes these tasks, and `w2v train` the others."""

    config: FinetuningConfig
    readout: Readout  # `set_vocabulary` builds it, once the number of outputs is known
    stored: StoredFeatures | None = None  # spares a frozen encoder its work

    admits_by_length = False
    length_setting = "task.longest_seconds"
    default_lm_weight: ClassVar[float] = 1.0
    default_layer: ClassVar[str] = "c"  # what `w2v extract` takes from such a recogniser
    alarms: ClassVar = {
        "no_words": Alarm(
            "The WER is stuck near 100, with outputs that are blank or unrelated to the audio. "
            "The usual cause is too low an optim.lr: try 0.002 with Adam, or 0.1 with SGD. "
            "Otherwise check that the transcripts belong to the audio."
        ),
        "no_separators": Alarm(
            "The WER is stuck near 100 though many tokens are right, so the words are split or "
            "spelt otherwise than in the transcripts. Compare the sample outputs with their "
            "references, and check task.word_separator and the lexicon."
        ),
    }
    displays: ClassVar = {
        "valid_wer": Display("Word error rate (%)", "WER {:.2f}", headline=True),
        "valid_ter": Display("Token error rate (%)", "TER {:.2f}"),
        "valid_blank_share": Display("Share of blanks", "blanks {:.0%}"),
    }

    def __init__(self, config: FinetuningConfig, model: Encoder) -> None:
        super().__init__()
        self.config = config
        self.model = model
        model.check_layers([config.layer])
        model.requires_grad_(config.unfreeze_after is not None)
        self.normalise = Normaliser.from_setting(config.normalise)  # until there is a vocabulary
        self._samples: list[dict[str, str]] = []

    @classmethod
    @abstractmethod
    def decoder(cls, vocabulary: Vocabulary, options: SearchOptions) -> Search:
        """From logits to words, for a recogniser that this task trained."""

    @classmethod
    def export_graph(cls, vocabulary: Vocabulary, out: Path) -> None:
        raise W2VError("format=fst writes the denominator graph of a task=lfmmi run. Give one.")

    @abstractmethod
    def output_names(self, vocabulary: Vocabulary) -> object:
        """What gives the head's outputs their meaning, in this vocabulary or any other task's."""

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
        config = self.config
        readout = self.readout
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
        labels = self.labels(self.normalise.words(utterance.text)) if usable else None
        return Example(utterance, audio, extras, labels)

    def forward(self, batch: Batch, update: int) -> Loss:
        return self._run(batch, update)[0]

    def evaluate(self, batch: Batch, update: int = 1) -> Metrics:
        loss, logits = self._run(batch, update)
        rows = zip(logits.float().cpu().numpy(), batch.examples, strict=False)
        real = [row[: self.readout.geometry.frames(len(example.audio))] for row, example in rows]
        counts = self.count_errors(list(batch.examples), real)
        found = {name: torch.tensor(count, device=logits.device) for name, count in counts.items()}
        return loss.totals() | found

    def count_words(self, examples: list[Example], hypotheses: list[list[str]]) -> dict[str, int]:
        errors = Errors()
        for example, hypothesis in zip(examples, hypotheses, strict=True):
            reference = self.normalise.words(example.utterance.text)
            errors.add(reference, self.normalise.words(" ".join(hypothesis)))
            if len(self._samples) < _SAMPLES_SHOWN:
                pair = {"reference": " ".join(reference), "hypothesis": " ".join(hypothesis)}
                self._samples.append(pair)
        return {"word_errors": errors.count, "words": errors.length}

    def take_samples(self) -> list[dict[str, str]]:
        samples, self._samples = self._samples, []
        return samples

    def selection_score(self, values: Row) -> float:
        """A recogniser is judged by its words, and by its loss only among equals."""
        return values["wer"] + 1e-3 * values["loss"] if "wer" in values else values["loss"]

    @classmethod
    def symptoms(cls, row: Row, patience: int) -> dict[str, bool]:
        if row.get("valid_wer") is None:
            return {}
        stuck = row["valid_wer"] >= _USELESS_WER and row["update"] >= patience
        spelt = row.get("valid_ter") is not None and row["valid_ter"] < 40
        return {"no_words": stuck and not spelt, "no_separators": stuck and spelt}

    @classmethod
    def has_learnt(cls, rows: list[Row]) -> bool:
        rates = [row["valid_wer"] for row in rows if row.get("valid_wer") is not None]
        return min(rates) < _USELESS_WER if rates else super().has_learnt(rows)

    def is_frozen(self, update: int) -> bool:
        return self.config.unfreeze_after is None or update <= self.config.unfreeze_after

    def group_rate(self, group: str, update: int) -> float:
        if group != "encoder":
            return 1.0
        return 0.0 if self.is_frozen(update) else self.config.encoder_lr_ratio

    def after_update(self, update: int) -> None:
        self.readout.head.keep_orthonormal()
        if self.stored and not self.is_frozen(update):
            self.stored.retire()

    def load_heads(
        self, heads: Mapping[str, Tensor], settings: Mapping[str, Any], vocabulary: Vocabulary
    ) -> list[str]:
        """Only if they read the same layer and name the same outputs."""
        same_outputs = self.output_names(vocabulary) == self.output_names(self.vocabulary)
        if not same_outputs or settings.get("layer") != self.config.layer:
            return []
        return super().load_heads(heads, settings, vocabulary)

    def read_text(
        self, utterances: Iterable[Utterance], tokens: list[str] | None = None, separator: str = ""
    ) -> tuple[TranscriptStats, Lexicon]:
        """The transcripts and the lexicon, in one normalisation that keeps the tokens apart."""
        config = self.config
        entries = read_entries(config.lexicon, config.encoding) if config.lexicon else []
        lexicon = by_word(entries, self.normalise)
        letters = tokens or [token for entry in entries for token in entry.spelling]
        normalise = self.normalise
        if is_by_letters(lexicon, separator):  # phones are not text, and are never normalised
            normalise = normalise.keeping(set(letters) - {separator})
        if normalise != self.normalise:
            lexicon = by_word(entries, normalise)
        stats = TranscriptStats.of(utterances, normalise)
        logger.info(str(normalise))
        for doubt in stats.doubts():
            logger.warning(doubt)
        return stats, lexicon

    def rebuild_vocabulary(self, stored: Vocabulary, utterances: Iterable[Utterance]) -> Vocabulary:
        before = Normaliser.of(stored)
        if self.config.normalise is None:
            self.normalise = Normaliser(before.steps)
        if before.version == 1:
            # Some files are read otherwise today, so they cannot show whether they have changed.
            logger.info("This run keeps the normalisation, tokens and lexicon that it stored.")
            return stored | {"digest": TranscriptStats.of(utterances, before).digest}
        require(  # the tokens may have brought in Turkish case
            set(self.normalise.steps) in ({*before.steps}, {*before.steps} - {"turkish"}),
            f"This run began with normalise={before.name}. Give that to resume it, or give a new "
            "run_dir= and init_from= this one.",
        )
        return self.build_vocabulary(utterances)

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """A subclass goes on to build `readout`."""
        self.vocabulary = vocabulary
        self.normalise = Normaliser.of(vocabulary)

    def compile(self, **options: Any) -> None:  # type: ignore[override]
        """The networks alone. A criterion's loops would tie a graph to one batch's transcripts."""
        self.model.compile(**options)
        self.readout.head.compile(**options)

    def encode(self, batch: Batch, frozen: bool) -> Tensor:
        """[B, T, C]: the layer that the head reads."""
        with contextlib.ExitStack() as modes:
            if frozen:
                modes.enter_context(evaluating(self.model))
                modes.enter_context(torch.no_grad())
            return self.model.layer(self.config.layer, batch.waveforms, batch.lengths)[0]

    def _run(self, batch: Batch, update: int) -> tuple[Loss, Tensor]:
        if not batch.examples:
            batch = self.dummy_batch(batch)
        frozen = self.is_frozen(update)
        if frozen and all(len(example.extras["features"]) for example in batch.examples):
            frames = self.readout.input_geometry.frames(batch.waveforms.shape[1])
            x = batch.extra("features", frames)
        else:
            x = self.encode(batch, frozen)
        mask = None
        if self.training:
            mask = Mask(batch.extras["time_mask"], batch.extras["channel_mask"])
        hidden, lengths = self.readout(x, batch.waveforms, batch.lengths, mask)
        return self.criterion(hidden, lengths, batch)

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
