"""The names and terms that a search should favour."""

import itertools
import logging
import re
from collections.abc import Callable
from pathlib import Path

from w2v.decoding.search import SearchOptions
from w2v.decoding.spelling import simplified
from w2v.errors import require
from w2v.text.normalise import Normaliser
from w2v.utils.lines import is_comment, read_lines, unquote
from w2v.utils.log import counted

logger = logging.getLogger(__name__)

Hotwords = dict[tuple[str, ...], float]  # each phrase's words, with its weight
BONUS = 1.5  # nats for each token of a phrase of weight 1
_MOST_WEIGHT = 10  # a larger number is more likely part of the phrase
_MOST_PHRASES = 100_000  # a longer file is running text, given by mistake
_MOST_CHARACTERS = 200  # in a line
_WEIGHTED = re.compile(r'(.*?)[\s,;:]+"?([-+]?\d*[.,]?\d+)"?')


def read_hotwords(
    options: SearchOptions, normalise: Normaliser, spell: Callable[[str], object]
) -> Hotwords:
    """Those that the recogniser can spell. `spell` gives a false value for any other word."""
    if not options.hotwords:
        return {}
    listed = _read(Path(options.hotwords).expanduser(), options.encoding, normalise)
    plain = Normaliser.from_setting([*normalise.steps, "punctuation"])

    def spellable(word: str) -> list[str]:
        """As it is written, or else without the marks and accents that have no token."""
        forms = [word], plain.words(word), plain.words(simplified(word))
        return next((words for words in forms if words and all(map(spell, words))), [])

    hotwords = {}
    lost = []
    for phrase, weight in listed.items():
        if all(parts := list(map(spellable, phrase))):
            hotwords[tuple(itertools.chain(*parts))] = weight
        else:
            lost.append(repr(" ".join(phrase)))
    if lost:
        problem = (
            f"The recogniser cannot spell {len(lost):,} of the {counted(len(listed), 'hotword')} "
            f"in {options.hotwords}: {', '.join(lost)}. Write each as it is spoken, in the letters "
            "of the training transcripts, or spell it in a lexicon=."
        )
        require(hotwords, problem)
        logger.warning(problem)
    return hotwords


def _read(path: Path, encoding: str | None, normalise: Normaliser) -> Hotwords:
    """A word or a phrase a line. A number at the end of a line is its weight."""
    hotwords: Hotwords = {}
    for line in read_lines(path, encoding=encoding):
        if is_comment(line):
            continue
        if len(line.text) > _MOST_CHARACTERS or len(hotwords) == _MOST_PHRASES:
            raise line.error(
                f"the limit is {_MOST_PHRASES:,} phrases, one a line, of {_MOST_CHARACTERS} "
                "characters each. Give running text as lm="
            )
        text = line.text.strip().rstrip(",;")
        weighted = _WEIGHTED.fullmatch(text)
        weight = float(weighted[2].replace(",", ".")) if weighted else 1.0
        if not 0 < weight <= _MOST_WEIGHT:
            raise line.error(
                f"a weight is above 0 and at most {_MOST_WEIGHT}. If this number is part of the "
                "phrase, write it as it is spoken, or put a weight after it"
            )
        if words := normalise.words(unquote(weighted[1] if weighted else text)):
            hotwords[tuple(words)] = weight
    require(hotwords, f"{path} has no hotwords. Give a word or a phrase a line.")
    return hotwords
