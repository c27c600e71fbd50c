"""The beam search over words, as far as it is the same for CTC and LF-MMI."""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from w2v.decoding import viterbi
from w2v.decoding.hotwords import BONUS, Hotwords, read_hotwords
from w2v.decoding.language_model import KenlmBinary
from w2v.decoding.ngrams import NOT_WORDS, START, UNKNOWN, NgramModel
from w2v.decoding.search import UNKNOWN_SCORE, SearchOptions
from w2v.decoding.word_graph import Spelling, WordGraph
from w2v.errors import require
from w2v.text.normalise import Normaliser
from w2v.utils.process import heartbeat

IMPOSSIBLE = -1e3  # nats; it is finite, so that some path always remains
_WINDOW_FRAMES = 2000  # a long recording's path is settled this many at a time
_LOOKAHEAD_FRAMES = 200  # beyond a window, in which its last words are decided


class WordSearch(ABC):
    """A subclass spells the words in its units, and reads them off the best path."""

    _margin: float  # nats; a hypothesis that is further behind the best is dropped
    _graph: viterbi.Graph

    def __init__(
        self,
        lm: NgramModel | KenlmBinary,
        topology: viterbi.Topology,
        options: SearchOptions,
        normalise: Normaliser,
    ) -> None:
        self._lm = lm
        self._topology = topology
        self._options = options
        self._normalise = normalise
        self._unigrams = lm.unigrams()
        # `The` and `the` are two words to the model, and one in the output.
        self._numbers: dict[str, list[int]] = defaultdict(list)
        for number, name in list(enumerate(lm.words))[len(NOT_WORDS) :]:
            if len(words := normalise.words(name)) == 1:
                self._numbers[words[0]].append(number)

    @abstractmethod
    def _emissions(self, logits: Any, is_last: bool) -> np.ndarray:
        """[frames, labels], in nats, for one window of the logits."""

    def _add_words(
        self, graph: WordGraph, spellings: Mapping[str, Sequence[Sequence[int]]]
    ) -> None:
        require(
            not self._options.lm or any(word in self._numbers for word in spellings),
            f"{self._options.lm} has none of the lexicon's words. Give a language model of words.",
        )
        for word, ways in spellings.items():
            for number, units in itertools.product(self._numbers.get(word, [UNKNOWN]), ways):
                graph.add_phrase([Spelling(word, units, number, self._unigrams[number])])

    def _add_hotwords(self, graph: WordGraph, spell: Callable[[str], Sequence[int]]) -> Hotwords:
        """`spell` gives no units for a word that the recogniser cannot spell."""

        def spelling(word: str) -> Spelling:
            number = self._numbers.get(word, [UNKNOWN])[0]
            is_unknown = self._options.lm and number == UNKNOWN
            correction = UNKNOWN_SCORE - self._unigrams[UNKNOWN] if is_unknown else 0.0
            return Spelling(word, spell(word), number, self._unigrams[number], correction)

        hotwords = read_hotwords(self._options, self._normalise, spell)
        for phrase, weight in hotwords.items():
            parts = list(map(spelling, phrase))
            graph.add_phrase(parts, weight * BONUS * sum(len(part.units) for part in parts))
        return hotwords

    def _best_path(
        self, logits: Any, beam: int, lm_weight: float, word_score: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `viterbi.best_path` gives it, for the emissions of all the logits."""
        binding = 0
        if isinstance(self._lm, KenlmBinary):
            self._lm.forget_states()
            binding = id(self._lm)
            viterbi.bindings[binding] = self._lm
        weights = float(lm_weight), float(word_score)  # an int would be compiled anew
        settings = viterbi.Settings(beam, self._margin, *weights, binding)
        last = np.zeros(1, viterbi.HYPOTHESIS)
        last["label"] = self._topology.start
        _, last["state"] = viterbi.advance(self._lm.rows, binding, 0, START)
        parts = []
        for start in itertools.count(0, _WINDOW_FRAMES):
            heartbeat()
            end = start + _WINDOW_FRAMES + _LOOKAHEAD_FRAMES
            is_last = end >= len(logits)
            emissions = self._emissions(logits[start:end], is_last)
            found = viterbi.best_path(
                emissions, last, is_last, self._topology, self._graph, self._lm.rows, settings
            )
            parts.append([column[: None if is_last else _WINDOW_FRAMES] for column in found])
            if is_last:
                break
            last = parts[-1][0][-1:]
        path, leads = map(np.concatenate, zip(*parts, strict=True))
        return path, leads
