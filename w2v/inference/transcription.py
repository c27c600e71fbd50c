"""From audio to words with their times, through a fine-tuned checkpoint."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch

from w2v.data.index import CorpusIndex
from w2v.data.scan import scan
from w2v.data.utterance import Reject, Utterance
from w2v.decoding.beam_search import UNKNOWN_SCORE, BeamSearch
from w2v.decoding.language_model import without_sentences
from w2v.errors import require
from w2v.inference.lm_tuning import tuned
from w2v.inference.scoring import Scored, Scorer, ScoringConfig, open_scorer
from w2v.models.asr.recogniser import Recogniser
from w2v.models.base import Encoder
from w2v.tasks.asr.finetuning import Search, SearchOptions, task_of
from w2v.text.normalise import Normaliser
from w2v.text.tokens import Span
from w2v.utils.log import muted
from w2v.utils.places import file_stamp
from w2v.utils.settings import (
    as_paths,
    check_range,
    setting,
)

_MOST_SETTINGS = 400


class Word(NamedTuple):
    text: str
    start: float  # seconds into the utterance
    end: float


@dataclass
class Transcript:
    id: str
    words: list[Word] = field(default_factory=list)
    problem: str | None = None  # why the audio could not be used

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


@dataclass
class DecodingConfig(ScoringConfig):
    lexicon: str | None = setting(
        None, "the words to search for; null: the language model's", role="input"
    )
    lm: str | None = setting(
        None, "plain text or an ARPA file; for CTC also a KenLM binary", common=True, role="input"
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

    def settings(
        self, default_weight: float, default_score: float = 0.0
    ) -> list[tuple[float, float]]:
        """Each (LM weight, word score) to decode with."""
        weights = default_weight if self.lm_weight is None else self.lm_weight
        scores = default_score if self.word_score is None else self.word_score
        axes = _numbers("lm_weight", weights), _numbers("word_score", scores)
        pairs = list(itertools.islice(itertools.product(*axes), _MOST_SETTINGS + 1))
        require(len(pairs) <= _MOST_SETTINGS, f"A sweep may have {_MOST_SETTINGS} pairs at most.")
        return pairs


class Transcriber:
    def __init__(self, scorer: Scorer, config: DecodingConfig) -> None:
        self.model = model = scorer.model
        task = task_of(model)
        self.config = config
        self._scorer = scorer
        defaults = task.search_defaults(model)
        self.settings = config.settings(defaults.lm_weight)
        self.normalise = Normaliser.of(model.vocabulary)
        self._upper_case = model.vocabulary.get("upper_case", False)
        options = SearchOptions(
            config.lexicon,
            config.lm,
            config.beam or defaults.beam,
            len(self.settings) > 1,
            config.encoding,
            config.unknown_score,
            _prior_offsets(model, config, defaults.prior_weight),
        )
        self._search = task.decoder(model.vocabulary, options)
        if config.lm and config.lm_weight is None and model.validation:
            start = self.settings[0]
            axes = task.lm_weights, task.word_scores if config.word_score is None else start[1:]
            files = [file_stamp(os.path.expanduser(f)) for f in (config.lm, config.lexicon) if f]
            identity = options, files, version("w2v")
            searches = functools.partial(self._tuning_searches, options, model.validation.texts)
            best = tuned(searches, model.validation, self.normalise, axes, start, identity)
            self.settings = config.settings(*best)

    def corpus(
        self, index: CorpusIndex, rows: np.ndarray | None = None
    ) -> Iterator[tuple[Utterance, list[Transcript]]]:
        """Every utterance, or these rows, in any order, with a transcript for each setting."""
        rows = np.arange(len(index)) if rows is None else rows
        for utterance, scored in self._scorer.corpus(index, rows):
            yield utterance, self._decode(utterance.id, scored)

    def waveform(self, audio: np.ndarray) -> list[Transcript]:
        return self._decode("", self._scorer.waveform(audio))

    def _tuning_searches(self, options: SearchOptions, texts: list[str]) -> tuple[Search, Search]:
        """With a language model that has not seen `texts`, or it would weigh too much; and none."""
        assert options.lm
        decoder = functools.partial(task_of(self.model).decoder, self.model.vocabulary)
        search = self._search
        with without_sentences(options.lm, options.encoding, self.normalise, texts) as lm, muted():
            search = search if lm == options.lm else decoder(options._replace(lm=lm))
            plain = decoder(SearchOptions())
        return search.narrowed() if isinstance(search, BeamSearch) else search, plain

    def _decode(self, name: str, scored: Scored | Reject) -> list[Transcript]:
        if isinstance(scored, Reject):
            return [Transcript(name, problem=scored.reason)] * len(self.settings)
        logits, samples = scored

        def word(span: Span) -> Word:
            start, end = (self._scorer.seconds_at(at, samples) for at in (span.start, span.end))
            text = self.normalise.upper(span.text) if self._upper_case else span.text
            return Word(text, start, end)

        found = (self._search(logits, *setting) for setting in self.settings)
        return [Transcript(name, list(map(word, spans))) for spans in found]


def _prior_offsets(model: Recogniser, config: DecodingConfig, default: float) -> np.ndarray | float:
    """Without them the blank is so likely that a search drops letters to reach a commoner word."""
    if not (config.lm and model.validation):
        require(
            not config.prior_weight,
            "prior_weight needs lm=, and a recogniser that w2v fine-tuned with a validation set, "
            "which gives the priors. Leave it out.",
        )
        return 0.0
    weight = default if config.prior_weight is None else config.prior_weight
    return -weight * model.validation.log_prior().numpy()


@contextlib.contextmanager
def open_transcriber(
    source: str | os.PathLike[str] | Encoder, config: DecodingConfig
) -> Iterator[Transcriber]:
    with open_scorer(source, config) as scorer:
        yield Transcriber(scorer, config)


def transcribe_audio(
    source: str | os.PathLike[str] | Encoder, audio: Any, config: DecodingConfig
) -> list[Transcript]:
    with open_transcriber(source, config) as transcriber:
        require(len(transcriber.settings) == 1, "Give one lm_weight and one word_score.")
        waveforms = audio if isinstance(audio, list | tuple) else [audio]
        if waveforms and all(hasattr(waveform, "shape") for waveform in waveforms):
            return [transcriber.waveform(_samples(waveform))[0] for waveform in waveforms]
        index = scan(as_paths(audio) or [], config)
        found = dict(transcriber.corpus(index))
    return [found[utterance][0] for utterance in index]


def _samples(waveform: Any) -> np.ndarray:
    samples = torch.as_tensor(waveform).detach().float().cpu().numpy()
    require(samples.ndim == 1, f"A waveform must have one axis, not {samples.ndim}.")
    return samples


def _numbers(key: str, value: Any) -> list[float]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    require(
        values and all(isinstance(v, int | float) and abs(v) < 1e6 for v in values),
        f"{key}={value} is impossible: give a number, or several to sweep, as in [1,1.5,2].",
    )
    return [float(v) for v in values]
