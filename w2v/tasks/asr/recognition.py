"""What the tasks that learn from transcripts share: their text, error rates and decoding."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, Example
from w2v.data.index import stable_hash
from w2v.data.utterance import Accept, Reject, Utterance
from w2v.decoding.search import Search, SearchOptions
from w2v.errors import W2VError, require
from w2v.models.base import Encoder
from w2v.models.recogniser import Readout, ReadoutConfig, Recogniser, ValidationScores
from w2v.ops.lengths import Lengths
from w2v.registry import TASKS
from w2v.tasks.base import Alarm, Display, Loss, Row, Sums, Vocabulary, too_short
from w2v.tasks.downstream import DownstreamConfig, DownstreamTask, Predictions, stored_readout
from w2v.text.error_rates import Scorer
from w2v.text.lexicon import Lexicon, by_word, read_entries
from w2v.text.normalise import NORMALISE_HELP, Normaliser
from w2v.text.tokens import is_by_letters
from w2v.text.transcripts import TranscriptStats, listing
from w2v.utils.lines import check_encoding
from w2v.utils.log import counted, muted
from w2v.utils.process import heartbeat
from w2v.utils.settings import (
    SAMPLE_RATE,
    check_range,
    free_setting,
    setting,
)

logger = logging.getLogger(__name__)

_TUNING_SECONDS = 600  # of validation audio whose logits are kept, for tuning a decoder
_TUNING_LOGITS = 1 << 22  # 8 MiB
_USELESS_WER = 95
_WRONG_PAIRINGS = 4  # the CER of chance is a mean over this many
_FEW_CHARACTERS = 500  # about 100 words, where a WER of 20 is uncertain by 8 either way

_ALARMS = {
    "no_words": Alarm(
        "The WER is stuck near 100. If the CER is well under chance, add labels or take a stronger "
        "encoder. If not, the usual cause is too low an optim.lr: try 0.002 with Adam, or 0.1 with "
        "SGD. Otherwise check that the transcripts belong to the audio."
    ),
    "no_separators": Alarm(
        "The WER is stuck near 100 though many tokens are right. Compare the sample outputs with "
        "their references. If most words have a wrong letter, as long words do after few labels, "
        "go by the CER and add labels. If they are split otherwise, check task.word_separator "
        "and any lexicon."
    ),
    "overfitting": Alarm(
        "The run is overfitting: the validation loss rises while the training loss falls. best.pt "
        "keeps the best weights. For better ones, add labels, mask more, or train for less long."
    ),
    "worse_than_start": Alarm(
        "The WER is worse than before the first update. best.pt is never worse than that start. "
        "If the run ends so, lower optim.lr, or check that data= is the same kind of speech as "
        "the validation set."
    ),
    "small_validation": Alarm(
        f"The validation set has under {_FEW_CHARACTERS} characters, so its error rates are "
        "rough. Unless the run fails or ends worse than it began, naming its folder loads "
        "last.pt. "
        "Give valid= with a few minutes of other speakers."
    ),
}


@dataclass
class FinetuningConfig(DownstreamConfig):
    lexicon: str | None = setting(
        None, "a file of words and their spellings", role="input", alias="lexicon"
    )
    normalise: Any = free_setting(None, NORMALISE_HELP, alias="normalise")
    encoding: str | None = free_setting(
        None, "the code page of tokens and lexicon; null: encoding=", alias="encoding"
    )
    unlabelled: Any = free_setting(
        None, "audio without text, to self-train on", role="corpus", alias="unlabelled", common=True
    )
    lm: str | None = free_setting(
        None, "text or an ARPA file, for transcribing it", role="input", alias="lm", common=True
    )
    min_confidence: float | None = free_setting(
        None,
        "of a transcript to learn from; null: half of validation's share of right words",
        alias="min_confidence",
    )

    @property
    def self_trains(self) -> bool:
        """`lm` alone is enough, because the rows of data that have no text are unlabelled too."""
        return bool(self.unlabelled or self.lm)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("task", self, "min_confidence", at_least=0, below=1)
        Normaliser.from_setting(self.normalise)
        check_encoding(self.encoding)


class SearchDefaults(NamedTuple):
    lm_weight: float = 1.0  # where tuning starts, if there is a validation set to tune on
    beam: int = 100
    prior_weight: float = 0.0


class _Scored(NamedTuple):
    """One validation utterance, for tuning a decoder."""

    key: int  # a hash, so that the same ones are kept on any number of ranks
    logits: np.ndarray  # [T, outputs]
    text: str
    hypothesis: str | None  # None if no decoder is installed


class FinetuningTask(DownstreamTask):
    """Trains a recogniser. A subclass brings the units, the criterion and the decoder."""

    config: FinetuningConfig

    lm_weights: ClassVar[tuple[float, ...]] = (0.5, 1.0, 1.5)  # what tuning chooses among
    word_scores: ClassVar[tuple[float, ...]] = (0.0,)
    default_layer: ClassVar[str] = "c"  # what `w2v extract` takes from such a recogniser
    error_rate = "cer"
    alarms: ClassVar = _ALARMS
    displays: ClassVar = {
        "valid_wer": Display("Word error rate (%)", "WER {:.2f}", headline=True),
        "valid_cer": Display("Character error rate (%)", "CER {:.2f}", headline=True),
        "valid_cer_chance": Display("", "(chance {:.0f})", headline=True),
        "valid_ter": Display("Token error rate (%)"),
        "valid_characters": Display(""),
        "valid_blank_share": Display("Share of blanks", "blanks {:.0%}"),
    }

    def __init__(self, config: FinetuningConfig, model: Encoder) -> None:
        super().__init__(config, model)
        self.spares_untranscribed = config.self_trains
        # The vocabulary brings the final one.
        self.normalise = Normaliser.from_setting(config.normalise, bool(config.lexicon))
        self._guesses_case = config.normalise is None  # neither the user nor a stored run chose it

    # What a subclass writes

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

    @classmethod
    @abstractmethod
    def token_names(cls, vocabulary: Vocabulary) -> list[str]:
        """The tokens or phones that words are spelt with."""

    @abstractmethod
    def allows_units(self, vocabulary: Vocabulary) -> bool:
        """Whether the run's token file or lexicon lets it go on with a trained head's units."""

    @abstractmethod
    def spelling(self, word: str) -> list[str]:
        """The word's first spelling in tokens or phones, or an empty list if it has none."""

    @abstractmethod
    def fewest_frames(self, words: list[str]) -> int | Reject:
        """The output frames that a path through these words needs, or why they have no path."""

    @abstractmethod
    def labels(self, words: list[str]) -> Any:
        """What `criterion` finds in an example's `labels`."""

    @abstractmethod
    def criterion(self, hidden: Tensor, frames: Lengths, batch: Batch) -> tuple[Loss, Tensor]:
        """The loss and the logits [B, T, outputs]. An example without labels has no term."""

    @abstractmethod
    def hypotheses(self, logits: list[np.ndarray]) -> list[list[str]] | None:
        """The words of each utterance's logits [T, outputs]. None if no decoder is installed."""

    def count_tokens(self, examples: list[Example], logits: list[np.ndarray]) -> dict[str, int]:
        """Further counts for validation, under the same names for any examples."""
        return {}

    # The vocabulary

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
        if self._guesses_case:
            stats.check_case()
        logger.info(str(normalise))
        for doubt in stats.doubts():
            logger.warning(doubt)
        return stats, lexicon

    def announce_growth(self, kept: int, new_units: Collection[str], noun: str) -> None:
        added = f" It gains {len(new_units)}, which start untrained: {listing(new_units)}"
        keeps = f"The recogniser keeps its head and its {counted(kept, noun)}."
        logger.info(keeps + added if new_units else keeps)

    def rebuild_vocabulary(self, stored: Vocabulary, utterances: Iterable[Utterance]) -> Vocabulary:
        before = Normaliser.of(stored)
        require(
            self.config.normalise is None or self.normalise.continues(before),
            f"This run began with normalise={before.name}. Give that to resume it, or give a new "
            "run_dir= and checkpoint= this one.",
        )
        self.normalise = Normaliser(before.steps)
        self._guesses_case = False
        if not self.inherited:
            return self.build_vocabulary(utterances)
        if not self.allows_units(stored):
            self.inherited = None  # so the result differs, and the resume is refused
        with muted():  # it would announce even the units that the run added as kept ones
            return self.build_vocabulary(utterances)

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        super().set_vocabulary(vocabulary)
        self.normalise = Normaliser.of(vocabulary)

    def can_keep_head(self, settings: Mapping[str, Any], vocabulary: Vocabulary) -> bool:
        return super().can_keep_head(settings, vocabulary) and self.allows_units(vocabulary)

    def known_share(self, utterances: Iterable[Utterance]) -> float:
        assert self.inherited
        new_units = set(self.token_names(self.vocabulary)) - set(self.token_names(self.inherited))
        if not new_units:
            return 1.0
        uses: Counter[str] = Counter()
        for word, count in TranscriptStats.of(utterances, self.normalise).words.items():
            for unit in self.spelling(word):
                uses[unit] += count
        return 1 - sum(uses[unit] for unit in new_units) / max(1, uses.total())

    def label_text(self, utterance: Utterance) -> str:
        return " ".join(self.normalise.words(utterance.text))

    @classmethod
    def inference_model(
        cls,
        encoder: Encoder,
        settings: dict[str, Any],
        vocabulary: Vocabulary,
        validation: dict[str, Any],
    ) -> Recogniser:
        outputs = len(cls.output_names(vocabulary))
        readout = Readout(stored_readout(ReadoutConfig, settings), encoder, outputs)
        scores = ValidationScores.of(validation, outputs)
        return Recogniser(encoder, readout, settings, vocabulary, scores)

    # Training

    def terms(self, frames: int) -> int:
        """The loss terms of an utterance with this many output frames."""
        return 1

    def admit(self, utterance: Utterance, samples: int) -> Accept | Reject:
        heartbeat()  # admitting a large corpus takes minutes, which must not look like a stall
        if not (words := self.normalise.words(utterance.text)):
            return Reject("no transcript: the list gives no text for it")
        if isinstance(needed := self.fewest_frames(words), Reject):
            return needed
        geometry = self.readout.geometry
        if geometry.frames(samples) < needed:
            return too_short(samples, geometry.samples(needed), "its transcript")
        if isinstance(verdict := super().admit(utterance, samples), Reject):
            return verdict
        return Accept(self.terms(geometry.frames(samples)), croppable=False)

    def prepare(self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator) -> Example:
        example = super().prepare(utterance, audio, rng)
        if isinstance(self.admit(utterance, len(audio)), Accept):
            example.labels = self.labels(self.normalise.words(utterance.text))
        return example

    def forward(self, batch: Batch, update: int) -> Loss:
        loss, _ = self.run_views(batch, update)[0]
        return loss

    def run_views(self, batch: Batch, update: int) -> list[tuple[Loss, Tensor]]:
        """The loss and the logits for each masked view of the head's input."""
        if not batch.examples:
            batch = self.dummy_batch(batch)
        views, lengths = self.head_inputs(batch, update)
        outputs = (self.readout.head(view, lengths) for view in views)
        return [self.criterion(hidden, frames, batch) for hidden, frames in outputs]

    # Validation

    def predict(self, batch: Batch, update: int) -> Predictions:
        loss, padded = self.run_views(batch, update)[0]
        examples = list(batch.examples)
        logits = [
            row[: self.readout.geometry.frames(len(example.audio))]
            for row, example in zip(padded.float().cpu().numpy(), examples, strict=False)
        ]
        counts = self.count_tokens(examples, logits)
        samples = []
        if (hypotheses := self.hypotheses(logits)) is not None:
            scorer = Scorer(self.normalise)
            for example, words in zip(examples, hypotheses, strict=True):
                hypothesis = " ".join(words)
                reference, _ = scorer.add(example.utterance.text or "", hypothesis)
                samples.append({"reference": reference, "hypothesis": hypothesis})
            counts |= {
                "word_errors": scorer.words.count,
                "words": scorer.words.length,
                "character_errors": scorer.characters.count,
                "characters": scorer.characters.length,
            }
        sums = {name: torch.tensor(count, device=padded.device) for name, count in counts.items()}
        heard: list[str | None] = [sample["hypothesis"] for sample in samples]
        outputs = list(map(_scored, examples, logits, heard or [None] * len(examples)))
        return Predictions(loss.totals() | sums, samples, outputs)

    def error_rates(self, sums: Sums) -> dict[str, Any]:
        """For `summarise`, from the counts of `predict`. Training has none."""
        if "words" not in sums:
            return {}
        return {
            "wer": 100 * sums["word_errors"] / sums["words"],
            "cer": 100 * sums["character_errors"] / sums["characters"],
            "characters": sums["characters"],
        }

    def thin_outputs(self, outputs: list[_Scored]) -> list[_Scored]:
        by_time = _TUNING_SECONDS * SAMPLE_RATE // self.readout.geometry.stride
        most_frames = min(by_time, _TUNING_LOGITS // self.readout.head.outputs)
        by_key = {scored.key: scored for scored in outputs}
        ordered = [by_key[key] for key in sorted(by_key)]
        frames = np.cumsum([len(scored.logits) for scored in ordered])
        return ordered[: frames.searchsorted(most_frames, "right")]

    def summarise_outputs(self, outputs: list[_Scored]) -> dict[str, float]:
        """The CER of chance: each hypothesis is scored against other utterances' transcripts.

        With few different sentences it is far under 100, because any of them is partly right.
        """
        hypotheses = [scored.hypothesis for scored in outputs if scored.hypothesis is not None]
        scorer = Scorer(self.normalise)
        for shift in range(1, min(len(hypotheses), 1 + _WRONG_PAIRINGS)):
            for number, hypothesis in enumerate(hypotheses):
                scorer.add(outputs[number - shift].text, hypothesis)
        return {"cer_chance": scorer.characters.percent} if len(hypotheses) > 1 else {}

    def pack_outputs(self, outputs: list[_Scored]) -> dict[str, Any]:
        if not outputs:
            return {}
        logits = torch.from_numpy(np.concatenate([scored.logits for scored in outputs]))
        frames = [len(scored.logits) for scored in outputs]
        return vars(ValidationScores(logits, frames, [scored.text for scored in outputs]))

    def selection_score(self, values: Row) -> float:
        """Mostly the CER: it is steadier than the WER, and some scripts have no spaces.

        The loss only breaks ties.
        """
        if "wer" not in values:
            return values["loss"]
        return values["wer"] / 4 + values["cer"] + 1e-3 * values["loss"]

    def is_worse(self, values: Row, start: Row) -> bool:
        return "wer" in start and start["wer"] < min(values["wer"], _USELESS_WER)

    @classmethod
    def prefers_best(cls, alarms: Collection[str]) -> bool:
        """A small validation set chooses by chance, but still shows that a run has done harm."""
        return "small_validation" not in alarms or "worse_than_start" in alarms

    @classmethod
    def symptoms(cls, row: Row, patience: int) -> dict[str, bool]:
        if row.get("valid_wer") is None:
            return {}
        stuck = row["valid_wer"] >= _USELESS_WER and row["update"] >= patience
        spelt = row.get("valid_ter") is not None and row["valid_ter"] < 40
        return {
            "no_words": stuck and not spelt,
            "no_separators": stuck and spelt,
            "small_validation": row.get("valid_characters", _FEW_CHARACTERS) < _FEW_CHARACTERS,
        }

    @classmethod
    def trends(cls, validations: list[Row]) -> dict[str, bool]:
        rows = [row for row in validations if row.get("valid_wer") is not None]
        if not rows:
            return {}
        first = rows[0]
        last = rows[-1]
        start = first["valid_wer"]
        knew_words = first["update"] == 0 and start < _USELESS_WER
        return {
            "worse_than_start": knew_words and last["valid_wer"] > start + max(0.5, 0.05 * start),
            "overfitting": _is_overfitting([row for row in rows if row["loss"] is not None]),
        }


def _scored(example: Example, logits: np.ndarray, hypothesis: str | None) -> _Scored:
    utterance = example.utterance
    key = stable_hash(f"{utterance.id} {utterance.text}")
    half = logits.clip(-6e4, 6e4).astype(np.float16)
    return _Scored(key, half, utterance.text or "", hypothesis)


def _is_overfitting(rows: list[Row]) -> bool:
    """A rising validation loss alone is not enough: CTC's often rises while its words improve."""
    if len(rows) < 2:
        return False
    lowest = min(rows, key=lambda row: row["valid_loss"])

    def is_past_its_best(row: Row) -> bool:
        has_risen = row["valid_loss"] > 1.1 * lowest["valid_loss"] + 0.02
        is_no_better = row["valid_wer"] >= lowest["valid_wer"]
        knows_by_heart = row["loss"] < 0.05 * row["valid_loss"]
        return has_risen and row["loss"] < lowest["loss"] and (is_no_better or knows_by_heart)

    return all(map(is_past_its_best, rows[-2:]))  # one validation alone may be noise


def task_of(recogniser: Recogniser) -> type[FinetuningTask]:
    """The task that trained a recogniser, which knows what its outputs mean."""
    return TASKS.find(recogniser.task_settings["name"]).module
