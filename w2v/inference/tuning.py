"""Fitting a decoder to a run's validation set: its weights, and its confidence."""

import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple

import numpy as np

from w2v.decoding.confidence import Calibration, are_right, evidence_for
from w2v.decoding.language_model import without_sentences
from w2v.decoding.search import Decoded, Search, SearchOptions
from w2v.models.recogniser import ValidationScores
from w2v.text.error_rates import Scorer
from w2v.text.normalise import Normaliser
from w2v.text.tokens import Span
from w2v.utils.cache import CacheEntry
from w2v.utils.log import bar, counted, muted
from w2v.utils.places import file_stamp
from w2v.utils.process import heartbeat

logger = logging.getLogger(__name__)

Setting = tuple[float, float]  # the language model's weight, and the word score
Axes = tuple[Sequence[float], Sequence[float]]  # the values of each that tuning chooses among
PLAIN_SETTING = (1.0, 0.0)
_CLEAR_GAIN = 0.8  # of the WER without a language model


class Rates(NamedTuple):
    cer: float
    wer: float


class Tuning(NamedTuple):
    setting: Setting | None  # None: the words are better without the language model
    rates: Rates  # with the best setting
    plain_rates: Rates  # without a language model
    calibration: Calibration | None  # None if no word was heard

    def announce(self, lm: str, utterances: int) -> None:
        before, after = self.plain_rates, self.rates
        effect = (
            f"On {counted(utterances, 'utterance')} of the run's validation set, that takes the "
            f"CER from {before.cer:.1f} to {after.cer:.1f}, and the WER from {before.wer:.1f} to "
            f"{after.wer:.1f}."
        )
        if self.setting:
            weight, score = self.setting
            logger.info(f"Decoding with lm_weight={weight:g} word_score={score:g}. {effect}")
        else:
            logger.warning(
                f"{lm} is not used, because it does not help even at its best weight. {effect} It "
                "probably lacks most of those words. Give more text, or force it with lm_weight=."
            )


@dataclass
class Tuner:
    validation: ValidationScores
    options: SearchOptions
    decoder: Callable[[SearchOptions], Search]
    words_of: Callable[[Decoded], list[Span]]  # those that each get a confidence
    normalise: Normaliser  # the recogniser's
    scoring: Normaliser

    def __call__(self, start: Setting, axes: Axes | None) -> Tuning:
        """Without `axes`, the setting stays at `start`. The result is cached."""
        options = self.options._replace(hotwords=None)  # they are for other speech than this
        logits = hashlib.blake2b(self.validation.logits.numpy().tobytes()).hexdigest()
        files = [file_stamp(os.path.expanduser(f)) for f in (options.lm, options.lexicon) if f]
        identity = logits, self.validation.texts, self.scoring, options, files, start, axes
        cached = CacheEntry("tuning", (identity, version("w2v")))
        if stored := cached.load(lambda path: json.loads(path.read_bytes())):
            setting, rates, plain_rates, calibration = stored
            calibration = calibration and Calibration(*calibration)
            return Tuning(
                setting and tuple(setting), Rates(*rates), Rates(*plain_rates), calibration
            )
        tuning = self._tuned(options, start, axes)
        cached.store(lambda path: path.write_text(json.dumps(tuning)))
        return tuning

    def _tuned(self, options: SearchOptions, start: Setting, axes: Axes | None) -> Tuning:
        search = self._unbiased_search(options)
        if not axes:
            rates = self._rates(search, start)
            return Tuning(start, rates, rates, self._calibration(search, start))
        best, rates = _descend(functools.partial(self._rates, search), axes, start)
        with muted():
            plain = self.decoder(options.without_lm())
        before = self._rates(plain, PLAIN_SETTING)
        # A language model may add a few wrong letters, but only if it mends many words.
        harms_letters = rates.cer > before.cer and rates.wer > _CLEAR_GAIN * before.wer
        must_stay = options.unknown_score is None  # the user allows only its words
        if (harms_letters or sum(rates) > sum(before)) and not must_stay:
            return Tuning(None, rates, before, self._calibration(plain, PLAIN_SETTING))
        return Tuning(best, rates, before, self._calibration(search, best))

    def _unbiased_search(self, options: SearchOptions) -> Search:
        """A language model that has seen the validation set would get too much weight."""
        if not options.lm:
            return self.decoder(options)
        texts = self.validation.texts
        with without_sentences(options.lm, options.encoding, self.normalise, texts) as lm, muted():
            return self.decoder(options._replace(lm=lm))

    def _decoded(
        self, search: Search, setting: Setting
    ) -> Iterator[tuple[Decoded, np.ndarray, str]]:
        for half_logits, reference in self.validation.pairs():
            heartbeat()
            logits = half_logits.float().numpy()
            yield search(logits, *setting), logits, reference

    def _rates(self, search: Search, setting: Setting) -> Rates:
        scorer = Scorer(self.scoring)
        for decoded, _, reference in self._decoded(search, setting):
            scorer.add(reference, decoded.text)
        return Rates(scorer.characters.percent, scorer.words.percent)

    def _calibration(self, search: Search, setting: Setting) -> Calibration | None:
        evidence = []
        is_right = []
        for decoded, logits, reference in self._decoded(search, setting):
            words = self.words_of(decoded)
            evidence += list(evidence_for(words, decoded, logits))
            is_right += are_right([word.text for word in words], reference, self.scoring)
        return Calibration.fit(np.array(evidence), np.array(is_right)) if evidence else None


def _descend(
    measure: Callable[[Setting], Rates], axes: Axes, start: Setting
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
            best = min([here, *near], key=lambda pair: (sum(rates(pair)), rates(pair).wer))
            if best == here:
                return here, rates(here)
            here = best
