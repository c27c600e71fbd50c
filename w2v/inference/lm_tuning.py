"""Choosing the language model's weight and the word score on a recogniser's own validation set."""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Sequence

from w2v.errors import W2VError
from w2v.models.asr.recogniser import ValidationScores
from w2v.tasks.asr.finetuning import Search
from w2v.text.error_rates import Errors
from w2v.text.normalise import Normaliser
from w2v.utils.files import cache_folder, write_text
from w2v.utils.log import bar, counted

logger = logging.getLogger(__name__)

Setting = tuple[float, float]  # the LM's weight, and the word score


def tuned(
    search: Search,
    validation: ValidationScores,
    normalise: Normaliser,
    axes: tuple[Sequence[float], Sequence[float]],
    start: Setting,
    identity: object,
) -> Setting:
    """`identity` is all else that decides the search's words. The result is cached under it."""
    digest = hashlib.blake2b(validation.logits.numpy().tobytes(), digest_size=12)
    digest.update(ascii((validation.texts, normalise, axes, start, identity)).encode())
    path = cache_folder() / "lm" / f"weights-{digest.hexdigest()}.json"
    try:
        weight, score, rate = json.loads(path.read_bytes())
    except (OSError, ValueError):
        weight, score, rate = _descend(search, validation, normalise, axes, start)
        with contextlib.suppress(W2VError):  # then it is tuned again next time
            write_text(path, json.dumps([weight, score, rate]))
    logger.info(
        f"Decoding with lm_weight={weight:g} word_score={score:g}, which got {rate:.1f}% of the "
        f"words wrong in {counted(len(validation.texts), 'utterance')} of the run's validation set."
    )
    return weight, score


def _descend(
    search: Search,
    validation: ValidationScores,
    normalise: Normaliser,
    axes: tuple[Sequence[float], Sequence[float]],
    start: Setting,
) -> tuple[float, float, float]:
    """Step to the best neighbour on the grid, until none is better."""
    pairs = [(logits.float().numpy(), normalise.words(text)) for logits, text in validation.pairs()]

    @functools.cache
    def rates(weight: float, score: float) -> tuple[float, float]:
        words = Errors()
        characters = Errors()
        for logits, reference in pairs:
            found = normalise.words(" ".join(span.text for span in search(logits, weight, score)))
            words.add(reference, found)
            characters.add(" ".join(reference), " ".join(found))
        progress.update()
        return words.percent + characters.percent, words.percent

    def beside(axis: Sequence[float], value: float) -> Sequence[float]:
        return axis[max(0, axis.index(value) - 1) : axis.index(value) + 2]

    with bar("tuning the language model's weight", "setting") as progress:
        here = start
        while True:
            near = [(weight, here[1]) for weight in beside(axes[0], here[0])]
            near += [(here[0], score) for score in beside(axes[1], here[1])]
            if (best := min([here, *near], key=lambda setting: rates(*setting))) == here:
                return *here, rates(*here)[1]
            here = best
