"""Decoding an LF-MMI model to words: Kaldi's decoder on a graph composed with kaldifst."""

import functools
import itertools
import logging
import math
from collections import Counter
from typing import Any

import numpy as np

from w2v.decoding.arpa import declared_size
from w2v.decoding.chain import EDGE, SILENCE, SILENCE_BETWEEN, ChainUnits, History
from w2v.decoding.hotwords import BONUS, read_hotwords
from w2v.decoding.language_model import is_kenlm_binary, lm_path, load_ngrams
from w2v.decoding.ngrams import NEVER, NOT_WORDS
from w2v.decoding.openfst import Arc, build_fst
from w2v.decoding.search import UNKNOWN_SCORE, Decoded, SearchOptions
from w2v.errors import import_extra, require
from w2v.text.normalise import Normaliser, fold
from w2v.text.tokens import Span
from w2v.utils.log import counted

logger = logging.getLogger(__name__)

Ngrams = dict[tuple[str, ...], tuple[float, float]]  # costs, of the n-gram and of backing off
MOST_NGRAMS = 10_000_000  # each takes about a kilobyte by the time that its graph is composed
_TEXT_ORDER = 3
_BEAM = 15.0
_BLOCK_FRAMES = 1000
_UNHEARD_COUNT = 0.05
_ANY = EDGE - 1  # a left phone that no biphone has


class GraphSearch:
    """Without a language model, words are as likely as they were in the training transcripts."""

    def __init__(
        self, units: ChainUnits, options: SearchOptions, normalise: Normaliser = fold
    ) -> None:
        self.units = units
        self.beam = options.beam
        lm = options.lm
        lexicon = options.read_lexicon(normalise)
        self._fst = import_extra("kaldifst", "fst")
        self._decoder = import_extra("kaldi_decoder", "fst")
        self._ngrams = _read_ngrams(lm, options.encoding, normalise, units) if lm else {}
        listed = lexicon or [words[0] for words in self._ngrams if len(words) == 1] or units.words
        listed = [word for word in listed if word and word not in NOT_WORDS]
        self._ways = {w: ways for w in listed if (ways := units.pronunciations(w, lexicon))}
        require(
            self._ways,
            f"No word can be said with this model's phones ({' '.join(units.phones[1:13])} ...). "
            "Give a lexicon= in those.",
        )
        if len(self._ways) < len(listed) and (lexicon or lm):
            lost = counted(len(listed) - len(self._ways), "word")
            logger.info(f"There is no pronunciation in this model's phones for {lost}.")
        if not lm:
            counts = {word: units.words.get(word, _UNHEARD_COUNT) for word in self._ways}
            total = sum(counts.values())
            self._ngrams = {(w,): (math.log(total / n), 0.0) for w, n in counts.items()}
            self._ngrams["</s>",] = (0.0, 0.0)
        self._words = [word for word in self._ways if (word,) in self._ngrams]
        require(self._words, f"{lm} has none of the lexicon's words. Give a model of words.")
        if unknown := self._ngrams.get(("<unk>",)):  # as KenLM scores a word that it lacks
            self._words = list(self._ways)
            self._ngrams = {(word,): (unknown[0], 0.0) for word in self._words} | self._ngrams
        self._bonuses: dict[str, float] = {}
        pronounce = functools.partial(units.pronunciations, lexicon=lexicon)
        for phrase, weight in read_hotwords(options, normalise, pronounce).items():
            self._ways |= {word: pronounce(word) for word in phrase}
            self._add_hotword(phrase, weight)
        self._words = list(dict.fromkeys([*self._words, *self._bonuses]))
        self._graphs: dict[tuple[float, float], Any] = {}

    def __call__(self, logits: Any, lm_weight: float, word_score: float) -> Decoded:
        if (lm_weight, word_score) not in self._graphs:
            self._graphs[lm_weight, word_score] = self._compose(lm_weight, word_score)
        options = self._decoder.FasterDecoderOptions(_BEAM, 50 * self.beam, min(200, self.beam))
        decoder = self._decoder.FasterDecoder(self._graphs[lm_weight, word_score], options)
        decoder.init_decoding()
        for start in range(0, len(logits), _BLOCK_FRAMES):  # an hour's logits may exceed memory
            block = np.ascontiguousarray(logits[start : start + _BLOCK_FRAMES], np.float32)
            decoder.advance_decoding(self._decoder.DecodableCtc(block, start))
        has_path, path = decoder.get_best_path()
        _, labels, numbers, _ = self._fst.get_linear_symbol_sequence(path)
        words = [word for number in numbers for word in self._words[number - 1].split(" ")]
        pdfs = np.array(labels, np.int64) - 1
        return Decoded(self._timed(words, labels) if has_path else [], pdfs, pdfs % 2 == 0)

    def _add_hotword(self, phrase: tuple[str, ...], weight: float) -> None:
        """A phrase is one word to the grammar."""
        name = " ".join(phrase)
        if len(phrase) > 1:
            self._ways[name] = [tuple(phone for word in phrase for phone in self._ways[word][0])]
        unknown = (-math.log(10) * UNKNOWN_SCORE, 0.0)
        cost = sum(min(unknown, self._ngrams.get((word,), unknown))[0] for word in phrase)
        self._ngrams[name,] = cost, self._ngrams.get((name,), unknown)[1]
        self._bonuses[name] = weight * BONUS * len(self._ways[name][0])

    def _compose(self, lm_weight: float, word_score: float) -> Any:
        """Labels count from 1. Marks that keep homophones apart follow the phones or words."""
        lexicon, marks = self._lexicon()
        graph = self._joined(lexicon, self._grammar(lm_weight, word_score))
        self._fst.determinize_star(graph)
        self._fst.minimize_encoded(graph)
        return self._joined(self._topology(marks), graph)

    def _joined(self, left: Any, right: Any) -> Any:
        self._fst.arcsort(left, "olabel")
        self._fst.arcsort(right, "ilabel")
        return self._fst.compose(left, right)

    def _grammar(self, lm_weight: float, word_score: float) -> Any:
        labels = {word: label for label, word in enumerate(self._words, start=1)}
        ngrams = {
            words: costs
            for words, costs in self._ngrams.items()
            if all(word in labels or word in ("<s>", "</s>") for word in words)
        }
        histories = [("<s>",), (), *(words[:-1] for words in ngrams)]
        states = {history: state for state, history in enumerate(dict.fromkeys(histories))}

        def reach(words: tuple[str, ...]) -> tuple[int, float]:
            """The state of these words' longest known end, and the cost of backing off to it."""
            if words in states:
                return states[words], 0.0
            state, cost = reach(words[1:])
            return state, cost + ngrams.get(words, (0, 0))[1]

        arcs: list[Arc] = []
        finals = {}
        for words, (cost, _) in ngrams.items():
            source = states[words[:-1]]
            if words[-1] == "</s>":
                finals[source] = lm_weight * cost
            elif words[-1] != "<s>":
                target, extra = reach(words)
                label = labels[words[-1]]
                cost = lm_weight * (cost + extra) - word_score - self._bonuses.get(words[-1], 0)
                arcs.append((source, target, label, label, cost))
        for history, state in states.items():
            if history:
                target, extra = reach(history[1:])
                cost = lm_weight * (ngrams.get(history, (0, 0))[1] + extra)
                arcs.append((state, target, len(labels) + 1, 0, cost))
        return build_fst(arcs, finals or {states[()]: 0.0})

    def _lexicon(self) -> tuple[Any, range]:
        """An optional silence leads from state 0 to state 1. Every word ends in a mark."""
        first_mark = len(self.units.phones) + 1
        uses = Counter[History]()
        pause = -math.log(SILENCE_BETWEEN)
        go_on = -math.log(1 - SILENCE_BETWEEN)
        arcs: list[Arc] = [(0, 1, SILENCE + 1, 0, pause), (0, 1, 0, 0, go_on)]
        arcs.append((1, 1, first_mark, len(self._words) + 1, 0.0))  # lets the grammar back off
        fresh = itertools.count(2)
        for label, word in enumerate(self._words, start=1):
            for way in self._ways[word]:
                uses[way] += 1
                source = 1
                for phone in way:
                    target = next(fresh)
                    arcs.append((source, target, phone + 1, label if source == 1 else 0, 0.0))
                    source = target
                arcs.append((source, 0, first_mark + uses[way], 0, 0.0))
        return build_fst(arcs, {1: 0.0}), range(first_mark, first_mark + max(uses.values()) + 1)

    def _topology(self, marks: range) -> Any:
        """From pdfs to phones. Each unit has a state that loops, and leads to a junction.

        A junction stands between two phones: there is one for each left phone that has biphones,
        and one for all others. State 0 is the junction before the first phone.
        """
        units = self.units
        lefts = [EDGE, *(left for left, _ in units.biphones), _ANY]
        junctions = {left: state for state, left in enumerate(dict.fromkeys(lefts))}
        arcs: list[Arc] = []
        for left, junction in junctions.items():
            for phone in range(len(units.phones)):
                pdf = units.pdf(left, phone)
                arcs.append((junction, len(junctions) + pdf // 2, pdf + 1, phone + 1, 0.0))
            arcs += [(junction, junction, 0, mark, 0.0) for mark in marks]
        for unit, (_, phone) in enumerate(units.units()):
            state = len(junctions) + unit
            onward = junctions.get(phone, junctions[_ANY])
            arcs += [(state, state, 2 * unit + 2, 0, 0.0), (state, onward, 0, 0, 0.0)]
        return build_fst(arcs, dict.fromkeys(junctions.values(), 0.0))

    def _timed(self, words: list[str], labels: list[int]) -> list[Span]:
        """Determinising moves a word's label, so its time comes from matching its phones."""
        phone_of = [phone for _, phone in self.units.units()]
        starts = [frame for frame, label in enumerate(labels) if label % 2]
        said = [
            (phone, start, end)
            for start, end in itertools.pairwise([*starts, len(labels)])
            if (phone := phone_of[labels[start] // 2]) != SILENCE
        ]
        phones = tuple(phone for phone, _, _ in said)
        # For each word, this maps a number of phones used up after it to the number before it.
        came_from: list[dict[int, int]] = [{0: 0}]
        for word in words:
            fits = {
                min(used + len(way), len(phones)): used  # the audio may end inside a word
                for used in came_from[-1]
                for way in self._ways[word]
                if used < len(phones)
                and way[: len(phones) - used] == phones[used : used + len(way)]
            }
            if fits:
                came_from.append(fits)
        spans = []
        used = max(came_from[-1])
        for word, fits in reversed(list(zip(words, came_from[1:], strict=False))):
            spans.append(Span(word, said[fits[used]][1], said[used - 1][2]))
            used = fits[used]
        return spans[::-1]


def _read_ngrams(
    file: str, encoding: str | None, normalise: Normaliser, units: ChainUnits
) -> Ngrams:
    """Where normalising makes two n-grams alike, the likelier one stays."""
    too_large = (
        f"{file} has over {MOST_NGRAMS:,} n-grams, the limit for an LF-MMI model's graph. Prune "
        "it, for instance with SRILM's `ngram -prune` or KenLM's `lmplz --prune`."
    )
    path = lm_path(file)
    require(not is_kenlm_binary(path), f"{file} is a KenLM binary. Give the ARPA file instead.")
    require(declared_size(path, encoding) <= MOST_NGRAMS, too_large)
    text_form = normalise.only_punctuation_of("".join(units.lexicon or units.words))
    model = load_ngrams(file, encoding, text_form, _TEXT_ORDER)
    require(len(model.rows.word) - 1 <= MOST_NGRAMS, too_large)
    spelt = {word: word if word in NOT_WORDS else normalise(word) for word in model.words}
    ngrams: Ngrams = {}
    for written, probability, backoff in model.ngrams():
        if probability > NEVER or written == ("<s>",):
            words = tuple(spelt[word] for word in written)
            costs = -math.log(10) * probability, -math.log(10) * backoff
            ngrams[words] = min(costs, ngrams.get(words, costs))
    return ngrams
