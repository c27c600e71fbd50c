"""Choosing the language model's weight and the word score on a recogniser's own validation set."""

import functools
import hashlib
import json
import logging
from collections.abc import Callable, Sequence

import numpy as np

from w2v.models.asr.recogniser import ValidationScores
from w2v.tasks.asr.finetuning import Search
from w2v.text.error_rates import Scorer
from w2v.text.normalise import Normaliser
from w2v.utils.cache import CacheEntry
from w2v.utils.log import bar, counted

logger = logging.getLogger(__name__)

Setting = tuple[float, float]  # the LM's weight, and the word score
Rates = tuple[float, float]  # the CER and the WER
_CLEAR_GAIN = 0.8  # of the WER without a language model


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
