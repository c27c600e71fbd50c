"""LF-MMI's beam search. Its units are phones, and its labels are pdfs."""

import itertools
import logging
import math
from typing import Any

import numpy as np

from w2v.decoding.chain import EDGE, SILENCE, SILENCE_BETWEEN, ChainUnits
from w2v.decoding.language_model import open_language_model
from w2v.decoding.ngrams import NEVER, NOT_WORDS, NgramModel
from w2v.decoding.search import UNKNOWN_SCORE, Decoded, SearchOptions
from w2v.decoding.viterbi import NONE, ROOT, Topology
from w2v.decoding.word_graph import WordGraph
from w2v.decoding.word_search import IMPOSSIBLE, WordSearch
from w2v.errors import require
from w2v.text.lexicon import Lexicon
from w2v.text.normalise import Normaliser, fold
from w2v.text.tokens import Span
from w2v.utils.log import counted

logger = logging.getLogger(__name__)

_TEXT_ORDER = 3
_BEAM_FACTOR = 50  # LF-MMI's scores are flatter than CTC's, so more hypotheses stay close
_UNHEARD_COUNT = 0.05  # of a lexicon's word that no training transcript has


class ChainSearch(WordSearch):
    """Without a language model, words are as likely as they were in the training transcripts."""

    _margin = 15.0  # as in Kaldi's recipes

    def __init__(
        self, units: ChainUnits, options: SearchOptions, normalise: Normaliser = fold
    ) -> None:
        lexicon = options.read_lexicon(normalise)
        text_form = normalise.only_punctuation_of("".join(units.lexicon or units.words))
        if options.lm:
            lm = open_language_model(options.lm, options.encoding, text_form, _TEXT_ORDER)
        else:
            lm = _training_unigrams(units, lexicon)
        self._phone_of_pdf = np.repeat([phone for _, phone in units.units()], 2)
        super().__init__(lm, _topology(units, self._phone_of_pdf), options, normalise)

        listed = [word for word in lexicon or self._numbers if word not in NOT_WORDS]
        spellings = {word: ways for word in listed if (ways := units.pronunciations(word, lexicon))}
        require(
            spellings,
            f"No word can be said with this model's phones ({' '.join(units.phones[1:13])} ...). "
            "Give a lexicon= in those.",
        )
        if lost := len(listed) - len(spellings):
            logger.info(f"This model's phones cannot pronounce {counted(lost, 'word')}.")

        graph = WordGraph()
        graph.add_arc(ROOT, SILENCE, ROOT, bonus=math.log(SILENCE_BETWEEN / (1 - SILENCE_BETWEEN)))
        self._add_words(graph, spellings)
        self._add_hotwords(graph, lambda word: next(iter(units.pronunciations(word, lexicon)), ()))
        self._graph, self._texts = graph.packed()

    def __call__(self, logits: Any, lm_weight: float, word_score: float) -> Decoded:
        lm_weight *= math.log(10)  # it weighs natural logs, as in Kaldi
        word_score += math.log(1 - SILENCE_BETWEEN)  # a silence's arc pays this back
        path, _ = self._best_path(logits, _BEAM_FACTOR * self._options.beam, lm_weight, word_score)
        pdfs = path["label"]
        begins_phone = pdfs % 2 == 0
        words = []
        start = 0
        for frame, end in itertools.pairwise([*np.flatnonzero(begins_phone).tolist(), len(pdfs)]):
            arc = path["ends"][frame]
            if arc != NONE:
                words.append(Span(self._texts[arc], start, end))
            if arc != NONE or self._phone_of_pdf[pdfs[frame]] == SILENCE:
                start = end
        return Decoded(words, pdfs, begins_phone)

    def _emissions(self, logits: Any, is_last: bool) -> np.ndarray:
        """A run that diverges is validated too, so the logits need not be finite."""
        scores = np.nan_to_num(np.asarray(logits, np.float32)).clip(IMPOSSIBLE, -IMPOSSIBLE)
        return np.pad(scores, [(0, 0), (0, 1)], constant_values=-np.inf)  # for the start's label


def _topology(units: ChainUnits, phone_of_pdf: np.ndarray) -> Topology:
    """A phone has one frame of its first pdf, and any number of the next. Its pdfs may depend on
    the phone before it, so each left phone of a biphone has a context. All others share context 0.
    """
    lefts = dict.fromkeys([SILENCE, *(left for left, _ in units.biphones)])
    context_of = {left: number for number, left in enumerate(lefts, 1)}
    labels = np.tile(2 * np.arange(len(units.phones)), (1 + len(lefts), 1))
    for left, phone in units.biphones:
        labels[context_of[left], phone] = units.pdf(left, phone)
    labels[context_of[SILENCE], SILENCE] = NONE  # one silence at a time, as in training
    contexts = np.array([context_of.get(phone, 0) for phone in [*phone_of_pdf.tolist(), EDGE]])
    start = units.pdf_count  # no frame has this label
    rests = np.append(np.arange(start) | 1, start)
    return Topology(start, labels, contexts, rests, repeats=False)


def _training_unigrams(units: ChainUnits, lexicon: Lexicon) -> NgramModel:
    words = [word for word in lexicon or units.words if units.pronunciations(word, lexicon)]
    counts = np.array([units.words.get(word, _UNHEARD_COUNT) for word in words])
    scores = [UNKNOWN_SCORE, NEVER, 0, *np.log10(counts / counts.sum())]
    return NgramModel.of_unigrams([*NOT_WORDS, *words], scores)
