"""What every search takes and gives, and the simplest one: CTC's greedy decoding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from w2v.text.lexicon import Lexicon, read_lexicon
from w2v.text.normalise import Normaliser
from w2v.text.tokens import Span, Tokens

UNKNOWN_SCORE = -5.0  # log10, for a word outside the language model, before its letters


class SearchOptions(NamedTuple):
    lexicon: str | None = None
    lm: str | None = None
    hotwords: str | None = None
    beam: int = 100
    encoding: str | None = None
    unknown_score: float | None = UNKNOWN_SCORE  # CTC; None allows no such word
    offsets: np.ndarray | float = 0.0  # CTC: added to each frame's logits
    weighs_by_coverage: bool = False  # CTC: the language model counts less where it lacks words

    def read_lexicon(self, normalise: Normaliser) -> Lexicon:
        return read_lexicon(self.lexicon, self.encoding, normalise) if self.lexicon else {}

    def without_lm(self) -> "SearchOptions":
        return self._replace(lm=None, offsets=0.0)


class Decoded(NamedTuple):
    words: list[Span]
    path: np.ndarray  # [T]: the output that each frame takes
    is_token: np.ndarray  # [T]: whether that output is a letter, a piece or the start of a phone
    leads: np.ndarray | None = None  # [T]: nats, over the best path that has another word there

    @classmethod
    def of_ctc(cls, path: np.ndarray, tokens: Tokens) -> "Decoded":
        marks = [*tokens.silent, tokens.label(tokens.separator), tokens.label(tokens.surround)]
        is_token = ~np.isin(path, [label for label in marks if label is not None])
        return cls(tokens.words(path.tolist()), path, is_token)

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


# Takes the logits [T, outputs], the language model's weight and the word score. The logits are an
# array, or whatever gives one for a slice of frames.
Search = Callable[[Any, float, float], Decoded]


def greedy_search(tokens: Tokens) -> Search:
    return lambda logits, *_: Decoded.of_ctc(logits.argmax(1), tokens)
