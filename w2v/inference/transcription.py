"""From audio to words with their times, through a fine-tuned checkpoint."""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from w2v.checkpoints import CheckpointSource, open_checkpoint
from w2v.data.index import CorpusIndex
from w2v.data.scan import scan
from w2v.data.sources import open_source
from w2v.data.stores.base import Rows
from w2v.data.utterance import Reject
from w2v.decoding.beam_search import UNKNOWN_SCORE, BeamSearch
from w2v.decoding.language_model import without_sentences
from w2v.errors import require
from w2v.inference.scoring import FrameScorer, RecognitionConfig, Scored, open_scorer
from w2v.inference.timed_text import Hypotheses, Transcript, Word
from w2v.inference.word_times import UNSPACED, Mark, letters_in, parted, widened
from w2v.models.base import Encoder
from w2v.models.recogniser import Recogniser, ValidationScores
from w2v.tasks.asr.ctc import CtcTask
from w2v.tasks.asr.recognition import Search, SearchOptions, task_of
from w2v.text.error_rates import Scorer
from w2v.text.normalise import Normaliser
from w2v.text.tokens import Span, Tokens
from w2v.utils.cache import CacheEntry
from w2v.utils.devices import enough_memory
from w2v.utils.log import bar, counted, muted
from w2v.utils.places import file_stamp
from w2v.utils.settings import as_paths, check_range, setting

logger = logging.getLogger(__name__)

_MOST_SETTINGS = 400
_LONGEST_WORD_SECONDS = 2.0  # a longer one lacks its separators, in any script
Setting = tuple[float, float]  # the LM's weight, and the word score
Rates = tuple[float, float]  # the CER and the WER
_CLEAR_GAIN = 0.8  # of the WER without a language model


@dataclass
class DecodingConfig(RecognitionConfig):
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
        options = SearchOptions(
            config.lexicon,
            config.lm,
            config.beam or defaults.beam,
            len(self.settings) > 1,
            config.encoding,
            config.unknown_score,
            _prior_offsets(model, config, defaults.prior_weight),
        )
        word_files = " and ".join(filter(None, (config.lm, config.lexicon))) or "the recogniser"
        with enough_memory(lambda: word_files, "Give less text, or a pruned ARPA or KenLM model"):
            self._search = task.decoder(model.vocabulary, options)
            if config.lm and config.lm_weight is None and model.validation:
                self.settings = config.settings(*self._tuned(config, options, model.validation))

    def corpus(
        self, index: CorpusIndex, rows: np.ndarray
    ) -> Generator[tuple[int, Hypotheses | Reject], None, None]:
        """Each row's number with its words, in any order."""
        with contextlib.closing(self._scorer.corpus(index, rows)) as results:
            yield from ((row, self._decode(scored)) for row, scored in results)

    def waveform(self, audio: np.ndarray) -> Hypotheses | Reject:
        return self._decode(self._scorer.waveform(audio))

    def _tuned(
        self, config: DecodingConfig, options: SearchOptions, validation: ValidationScores
    ) -> Setting:
        task = task_of(self.model)
        start = self.settings[0]
        axes = task.lm_weights, task.word_scores if config.word_score is None else start[1:]
        files = [file_stamp(os.path.expanduser(f)) for f in (config.lm, config.lexicon) if f]
        identity = options, files, version("w2v")
        searches = functools.partial(self._tuning_searches, options, validation.texts)
        return tuned(searches, validation, self.scoring, axes, start, identity)

    def _tuning_searches(self, options: SearchOptions, texts: list[str]) -> tuple[Search, Search]:
        """A search with the language model, and one without.

        The language model must not have seen `texts`, or tuning would give it too much weight.
        """
        assert options.lm
        decoder = functools.partial(task_of(self.model).decoder, self.model.vocabulary)
        search = self._search
        with without_sentences(options.lm, options.encoding, self.normalise, texts) as lm, muted():
            search = search if lm == options.lm else decoder(options._replace(lm=lm))
            plain = decoder(SearchOptions())
        return search.narrowed() if isinstance(search, BeamSearch) else search, plain

    def _decode(self, scored: Scored | Reject) -> Hypotheses | Reject:
        if isinstance(scored, Reject):
            return scored
        seconds_at = functools.partial(self._scorer.seconds_at, scored=scored)
        tokens = self._ctc_tokens

        def words_in(span: Span) -> Iterator[Word]:
            text = self.normalise.upper(span.text) if self._upper_case else span.text
            word = Word(text, seconds_at(span.start), seconds_at(span.end))
            is_unspaced = UNSPACED.search(text) or word.end - word.start > _LONGEST_WORD_SECONDS
            if not (tokens and is_unspaced):
                return iter([word])
            path = scored.logits[span.start : span.end].argmax(1).tolist()
            marks = [
                Mark(letters, seconds_at(span.start + start), seconds_at(span.start + end))
                for token, start, end in itertools.chain(*tokens.parts_by_word(path))
                if (letters := letters_in(token))
            ]
            return parted(word, marks)

        searched = (self._search(scored.logits, *pair) for pair in self.settings)
        marked = [[word for span in spans for word in words_in(span)] for spans in searched]
        extent = seconds_at(0), seconds_at(len(scored.logits))
        timed = [widened(words, *extent) for words in marked] if tokens else marked
        gaps = scored.utterance.gap_times()
        return [[word.outside(gaps) for word in words] for words in timed]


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


@contextlib.contextmanager
def open_transcriber(
    source: str | os.PathLike[str] | CheckpointSource | Encoder, config: DecodingConfig
) -> Iterator[Transcriber]:
    if not isinstance(source, CheckpointSource | Encoder):
        source = open_checkpoint(source)
    with open_scorer(source, config) as scorer:
        yield Transcriber(scorer, config)


def transcribe_audio(
    source: str | os.PathLike[str] | Encoder, audio: Any, config: DecodingConfig
) -> list[Transcript]:
    """For `w2v.transcribe`, which returns its transcripts and so needs no store."""
    with open_transcriber(source, config) as transcriber:
        require(len(transcriber.settings) == 1, "Give one lm_weight and one word_score.")
        waveforms = audio if isinstance(audio, list | tuple) else [audio]
        if waveforms and all(hasattr(waveform, "shape") for waveform in waveforms):
            return [_transcript("", transcriber.waveform(_samples(one))) for one in waveforms]
        index = scan([open_source(name, config) for name in as_paths(audio) or []])
        results = dict(transcriber.corpus(index, np.arange(len(index))))
    names = map(Rows(index).distinct_id, index)
    return [_transcript(name, results[row]) for row, name in enumerate(names)]


def _transcript(name: str, result: Hypotheses | Reject) -> Transcript:
    if isinstance(result, Reject):
        return Transcript(name, problem=result.reason)
    return Transcript(name, result[0])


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


def tuned(
    searches: Callable[[], tuple[Search, Search]],
    validation: ValidationScores,
    normalise: Normaliser,
    axes: tuple[Sequence[float], Sequence[float]],
    start: Setting,
    identity: object,
) -> Setting:
    """`searches` makes a search with the language model, and one without.

    `identity` is all else that decides their words. The result is cached under it.
    """
    logits = hashlib.blake2b(validation.logits.numpy().tobytes()).hexdigest()
    cached = CacheEntry("lm-weights", (logits, validation.texts, normalise, axes, start, identity))
    if not (tuning := cached.load(lambda path: json.loads(path.read_bytes()))):
        search, plain = searches()
        pairs = [(x.float().numpy(), text) for x, text in validation.pairs()]
        rates = functools.partial(_rates, pairs, normalise)
        best, best_rates = _descend(functools.partial(rates, search), axes, start)
        tuning = [best, best_rates, rates(plain, (1.0, 0.0))]
        cached.store(lambda path: path.write_text(json.dumps(tuning)))
    (weight, score), after, before = tuning
    logger.info(
        f"Decoding with lm_weight={weight:g} word_score={score:g}. On "
        f"{counted(len(validation.texts), 'utterance')} of the run's validation set, that takes "
        f"the CER from {before[0]:.1f} to {after[0]:.1f}, and the WER from {before[1]:.1f} to "
        f"{after[1]:.1f}."
    )
    if after[0] > before[0] and after[1] > _CLEAR_GAIN * before[1]:
        logger.warning(
            "This language model adds wrong letters there, and mends few words. It probably lacks "
            "most of them. Give more text, or leave lm= out."
        )
    return weight, score


def _rates(
    pairs: list[tuple[np.ndarray, str]], normalise: Normaliser, search: Search, setting: Setting
) -> Rates:
    scorer = Scorer(normalise)
    for logits, reference in pairs:
        scorer.add(reference, " ".join(span.text for span in search(logits, *setting)))
    return scorer.characters.percent, scorer.words.percent


def _descend(
    measure: Callable[[Setting], Rates],
    axes: tuple[Sequence[float], Sequence[float]],
    start: Setting,
) -> tuple[Setting, Rates]:
    """Step to the best neighbour on the grid, until none is better."""

    @functools.cache
    def rates(setting: Setting) -> Rates:
        progress.update()
        return measure(setting)

    def beside(axis: Sequence[float], value: float) -> Sequence[float]:
        return axis[max(0, axis.index(value) - 1) : axis.index(value) + 2]

    with bar("tuning the language model's weight", "setting") as progress:
        here = start
        while True:
            near = [(weight, here[1]) for weight in beside(axes[0], here[0])]
            near += [(here[0], score) for score in beside(axes[1], here[1])]
            best = min([here, *near], key=lambda pair: (sum(rates(pair)), rates(pair)[1]))
            if best == here:
                return here, rates(here)
            here = best
