"""From audio to words with their times, through a fine-tuned checkpoint."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from w2v.data.index import CorpusIndex
from w2v.data.utterance import Reject
from w2v.decoding.confidence import evidence_for
from w2v.decoding.search import UNKNOWN_SCORE, Decoded, Search, SearchOptions
from w2v.errors import require
from w2v.inference.scoring import FrameScorer, ModelSource, RecognitionConfig, Scored, open_scorer
from w2v.inference.timed_text import Hypotheses, Transcript, Word
from w2v.inference.tuning import PLAIN_SETTING, Setting, Tuner, Tuning
from w2v.inference.word_times import Mark, letters_in, parted, widened
from w2v.models.recogniser import Recogniser, ValidationScores
from w2v.tasks.asr.ctc import CtcTask
from w2v.tasks.asr.recognition import task_of
from w2v.text.normalise import UNSPACED, Normaliser
from w2v.text.tokens import Span, Tokens
from w2v.utils.devices import enough_memory
from w2v.utils.settings import SAMPLE_RATE, check_range, setting

_MOST_SETTINGS = 400  # each decodes the whole corpus, and has its words stored
_LONGEST_WORD_SECONDS = 2.0  # a longer one lacks its separators, in any script


@dataclass
class DecodingConfig(RecognitionConfig):
    lexicon: str | None = setting(
        None, "the words to search for; null: the language model's", role="input"
    )
    lm: str | None = setting(
        None, "plain text or an ARPA file; for CTC also a KenLM binary", common=True, role="input"
    )
    hotwords: str | None = setting(
        None, "words or phrases to favour, one a line", common=True, role="input"
    )
    lm_weight: Any = setting(None, "null: tuned on the run's validation set; [a,b] sweeps")
    word_score: Any = setting(
        None, "added for each word; null: tuned with lm_weight, or 0; [a,b] sweeps"
    )
    unknown_score: float | None = setting(
        UNKNOWN_SCORE, "CTC: log10 probability of a word outside lm; null: none is allowed"
    )
    prior_weight: float | None = setting(
        None, "CTC with lm: divide by the tokens' priors to this power; null: as suits the recipe"
    )
    beam: int | None = setting(None, "hypotheses kept a frame; null: as suits the recipe")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("", self, "beam", above=0, below=1e6)
        check_range("", self, "unknown_score", above=-1e3, below=1e3)
        check_range("", self, "prior_weight", at_least=0, below=2)

    def settings(self, default_weight: float) -> list[Setting]:
        """Each pair to decode with."""
        weights = default_weight if self.lm_weight is None else self.lm_weight
        scores = 0.0 if self.word_score is None else self.word_score
        axes = _numbers("lm_weight", weights), _numbers("word_score", scores)
        pairs = list(itertools.islice(itertools.product(*axes), _MOST_SETTINGS + 1))
        require(len(pairs) <= _MOST_SETTINGS, f"A sweep may have {_MOST_SETTINGS} pairs at most.")
        return pairs


class Transcriber:
    def __init__(self, scorer: FrameScorer, config: DecodingConfig) -> None:
        self.model = model = scorer.model
        task = task_of(model)
        self._scorer = scorer
        defaults = task.search_defaults(model)
        self.settings = config.settings(defaults.lm_weight)
        self.normalise = Normaliser.of(model.vocabulary)
        # A mark that the model has no token for is no error of the model's.
        self.scoring = self.normalise.for_scoring(task.token_names(model.vocabulary))
        self._ctc_tokens = Tokens.of(model.vocabulary) if issubclass(task, CtcTask) else None
        self._upper_case = model.vocabulary.get("upper_case", False)
        self._frame_seconds = model.readout.geometry.stride / SAMPLE_RATE
        is_greedy = self._ctc_tokens and not (config.lm or config.lexicon)
        is_sweep = len(self.settings) > 1
        require(
            not (is_greedy and is_sweep),
            "Greedy decoding has nothing to sweep. Give lm= or lexicon=.",
        )
        options = SearchOptions(
            config.lexicon,
            config.lm,
            config.hotwords,
            config.beam or defaults.beam,
            config.encoding,
            config.unknown_score,
            _prior_offsets(model, config, defaults.prior_weight),
            weighs_by_coverage=config.lm_weight is None and not model.validation,
        )
        word_files = " and ".join(filter(None, (config.lm, config.lexicon))) or "the recogniser"
        with enough_memory(lambda: word_files, "Give less text, or a pruned ARPA or KenLM model"):
            self._search = task.decoder(model.vocabulary, options)
            self.tuning: Tuning | None = None
            if model.validation and not is_sweep:
                self.tuning = self._tune(config, options, model.validation)
        self._calibration = self.tuning and self.tuning.calibration

    @property
    def is_calibrated(self) -> bool:
        return self._calibration is not None

    def corpus(
        self, index: CorpusIndex, rows: np.ndarray
    ) -> Generator[tuple[int, Hypotheses | Reject], None, None]:
        """Each row's number with its words, in any order."""
        with contextlib.closing(self._scorer.corpus(index, rows)) as results:
            yield from ((row, self._decode(scored)) for row, scored in results)

    def audio(self, audio: Any, config: DecodingConfig) -> list[Transcript]:
        """Of a caller's paths or waveforms, in order."""
        return [
            Transcript(name, problem=result.reason)
            if isinstance(result, Reject)
            else Transcript(name, result[0], calibrated=self.is_calibrated)
            for name, result in self._scorer.audio(audio, config, self._decode)
        ]

    def _tune(
        self, config: DecodingConfig, options: SearchOptions, validation: ValidationScores
    ) -> Tuning:
        """This sets the search and the settings to those that the validation set prefers."""
        task = task_of(self.model)

        def decoder(wanted: SearchOptions) -> Search:
            is_built = (wanted.lm, wanted.hotwords) == (options.lm, options.hotwords)
            return self._search if is_built else task.decoder(self.model.vocabulary, wanted)

        def words_of(decoded: Decoded) -> list[Span]:
            return [span for span, _ in self._parts(decoded)]

        tuner = Tuner(validation, options, decoder, words_of, self.normalise, self.scoring)
        start = self.settings[0]
        if not config.lm or config.lm_weight is not None:
            return tuner(start, None)
        word_scores = task.word_scores if config.word_score is None else start[1:]
        tuning = tuner(start, (task.lm_weights, word_scores))
        tuning.announce(config.lm, len(validation.texts))
        self.settings = [tuning.setting or PLAIN_SETTING]
        if not tuning.setting:
            self._search = decoder(options.without_lm())
        return tuning

    def _decode(self, scored: Scored | Reject) -> Hypotheses | Reject:
        if isinstance(scored, Reject):
            return scored
        return [self._words(self._search(scored.logits, *pair), scored) for pair in self.settings]

    def _words(self, decoded: Decoded, scored: Scored) -> list[Word]:
        if not (parts := list(self._parts(decoded))):
            return []
        evidence = evidence_for([span for span, _ in parts], decoded, scored.logits)
        confidences = self._calibration(evidence) if self._calibration else evidence[:, 0]
        seconds_at = functools.partial(self._scorer.seconds_at, scored=scored)
        words = []
        for (span, is_joined), confidence in zip(parts, confidences.tolist(), strict=True):
            text = self.normalise.upper(span.text) if self._upper_case else span.text
            times = seconds_at(span.start), seconds_at(span.end)
            words.append(Word(text, *times, confidence, is_joined=is_joined))
        if self._ctc_tokens:
            words = widened(words, seconds_at(0), seconds_at(len(scored.logits)))
        gaps = scored.utterance.gap_times()
        return [word.outside(gaps) for word in words]

    def _parts(self, decoded: Decoded) -> Iterator[tuple[Span, bool]]:
        """Each word, and whether it is joined to the one before. Text without spaces is parted."""
        tokens = self._ctc_tokens
        step = self._frame_seconds
        for span in decoded.words:
            word = Word(span.text, step * span.start, step * span.end)
            is_unspaced = (
                UNSPACED.search(span.text) or word.end - word.start > _LONGEST_WORD_SECONDS
            )
            if not (tokens and is_unspaced):
                yield span, False
                continue
            path = decoded.path[span.start : span.end].tolist()
            marks = [
                Mark(letters, word.start + step * start, word.start + step * end)
                for token, start, end in itertools.chain(*tokens.parts_by_word(path))
                if (letters := letters_in(token))
            ]
            for part in parted(word, marks):
                frames = round(part.start / step), round(part.end / step)
                yield Span(part.text, *frames), part.is_joined


def _prior_offsets(model: Recogniser, config: DecodingConfig, default: float) -> np.ndarray | float:
    """Without priors, the blank is so likely that a search drops letters for a commoner word."""
    if not config.lm or model.log_prior is None:
        require(
            not config.prior_weight,
            "prior_weight needs lm=, and a recogniser that w2v fine-tuned with a validation set, "
            "which gives the priors. Leave it out.",
        )
        return 0.0
    weight = default if config.prior_weight is None else config.prior_weight
    return -weight * model.log_prior.numpy()


def transcribe_audio(source: ModelSource, audio: Any, config: DecodingConfig) -> list[Transcript]:
    """For `w2v.transcribe`, which returns its transcripts and so needs no store."""
    with open_scorer(source, config) as scorer:
        transcriber = Transcriber(scorer, config)
        require(len(transcriber.settings) == 1, "Give one lm_weight and one word_score.")
        return transcriber.audio(audio, config)


def _numbers(key: str, value: Any) -> list[float]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    require(
        values and all(isinstance(v, int | float) and abs(v) < 1e6 for v in values),
        f"{key}={value} is impossible: give a number, or several to sweep, as in [1,1.5,2].",
    )
    return [float(v) for v in values]
