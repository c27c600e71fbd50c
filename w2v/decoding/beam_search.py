"""CTC's beam search, with a language model of words, a lexicon or hotwords."""

import itertools
import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from w2v.decoding.confidence import evidence_for
from w2v.decoding.language_model import KenlmBinary, open_language_model
from w2v.decoding.ngrams import UNKNOWN, NgramModel
from w2v.decoding.search import Decoded, SearchOptions
from w2v.decoding.viterbi import NONE, ROOT, Topology
from w2v.decoding.word_graph import WordGraph
from w2v.decoding.word_search import IMPOSSIBLE, WordSearch
from w2v.errors import require
from w2v.text.lexicon import Lexicon
from w2v.text.normalise import TAG, UNSPACED, unspaced_parts
from w2v.text.tokens import Span, Tokens
from w2v.text.transcripts import commonest
from w2v.utils.log import counted

logger = logging.getLogger(__name__)

_TEXT_ORDER = 4
_LETTER_SCORE = -0.8  # log10, for each letter of a word outside the language model
_SURE = 0.9  # a greedy word with a lower raw confidence may be misspelt, and so proves no gap
_COVERAGE_POWER = 6  # a model that has half of the words then counts for next to nothing


class BeamSearch(WordSearch):
    """Without a lexicon, the words are the language model's, spelt as in training.

    Any other word then has the log10 probability `unknown_score`, plus that of its letters.
    With hotwords alone, any sequence of tokens is allowed, as in greedy decoding.
    """

    _margin = 20.0

    def __init__(self, tokens: Tokens, options: SearchOptions) -> None:
        lm = _language_model(tokens, options)
        super().__init__(lm, _topology(tokens), options, tokens.normalise)
        self.tokens = tokens
        self._letters = _letter_labels(tokens)
        unspaced = sum(bool(UNSPACED.match(tokens.names[label])) for label in self._letters)
        self._is_unspaced = 2 * unspaced > len(self._letters)
        self._separator = tokens.label(tokens.separator) if tokens.separator else None
        self._ends_words = self._separator is not None and not self._is_unspaced
        self._known = {part for word in self._numbers for part in unspaced_parts(word)}

        graph = WordGraph()
        for mark in (self._separator, tokens.label(tokens.surround)):
            if mark is not None:
                graph.add_arc(ROOT, mark, ROOT)
        lexicon = options.read_lexicon(tokens.normalise)
        self._is_free = not (options.lm or lexicon)
        can_spell = bool(self._letters) and (self._ends_words or self._is_unspaced)
        self._is_open = can_spell and not lexicon and options.unknown_score is not None
        spellings = {}
        if self._is_free:
            self._add_any_tokens(graph)
        else:
            spellings = self._spellings(lexicon or {word: [] for word in self._numbers})
            self._add_words(graph, spellings)
            if self._is_open:
                self._add_unknown_words(graph)
        self._favour_hotwords(graph, spellings)
        self._graph, self._texts = graph.packed()

    def __call__(self, logits: Any, lm_weight: float, word_score: float) -> Decoded:
        if self._options.weighs_by_coverage and self._is_open and not self._is_free:
            lm_weight *= self._coverage(logits) ** _COVERAGE_POWER
        path, leads = self._best_path(logits, self._options.beam, lm_weight, word_score)
        decoded = Decoded.of_ctc(path["label"][:-1], self.tokens)
        if self._is_free:
            return decoded

        decoded = decoded._replace(leads=leads)
        if self._is_unspaced and not self._options.lexicon:  # only the path knows where spaces are
            return decoded

        words = []
        ends = (1 + np.flatnonzero(path["ends"] != NONE)).tolist()
        for start, end in itertools.pairwise([0, *ends]):
            if heard := self.tokens.words(decoded.path[start:end].tolist()):
                text = self._texts[path["ends"][end - 1]] or heard[0].text
                words.append(Span(text, start + heard[0].start, start + heard[-1].end))
        return decoded._replace(words=words)

    # The graph

    def _add_unknown_words(self, graph: WordGraph) -> None:
        """`unknown_score` replaces the model's own score for <unk>, which may be down to -100."""
        first = (self._options.unknown_score or 0) + _LETTER_SCORE
        replaced = -self._unigrams[UNKNOWN]
        if self._separator is None or self._is_unspaced:  # each letter is then a word
            for label in self._letters:
                graph.add_arc(ROOT, label, ROOT, UNKNOWN, first + replaced)
            return
        inside = graph.add_node()
        for label in self._letters:
            graph.add_arc(ROOT, label, inside, lm=first)
            graph.add_arc(inside, label, inside, lm=_LETTER_SCORE)
        graph.add_arc(inside, self._separator, ROOT, UNKNOWN, replaced)

    def _add_any_tokens(self, graph: WordGraph) -> None:
        """Where a separator ends each word, a hotword cannot begin inside one."""
        inside = graph.add_node() if self._ends_words else ROOT
        for label in sorted(set(range(len(self.tokens.names))) - set(self.tokens.silent)):
            for source in {ROOT, inside}:
                graph.add_arc(source, label, ROOT if label == self._separator else inside)

    def _favour_hotwords(self, graph: WordGraph, spellings: dict[str, list[list[int]]]) -> None:
        def spell(word: str) -> list[int]:
            trained = filter(None, map(self._labels, self.tokens.spellings(word)))
            return next(itertools.chain(spellings.get(word, []), trained), [])

        hotwords = self._add_hotwords(graph, spell)
        # Among words that sound alike, a path is read as the lexicon's first.
        lexicon = self.tokens.lexicon
        favoured = {word: lexicon[word] for word in itertools.chain(*hotwords) if word in lexicon}
        self.tokens = replace(self.tokens, lexicon=favoured | lexicon)

    def _labels(self, spelling: list[str]) -> list[int] | None:
        if not self._ends_words:
            spelling = [token for token in spelling if token != self.tokens.separator]
        return None if None in map(self.tokens.label, spelling) else self.tokens.packed(spelling)

    def _spellings(self, lexicon: Lexicon) -> dict[str, list[list[int]]]:
        """The words to search for, with those of their spellings that the model has tokens for."""
        tokens = self.tokens
        listed = Counter(token for ways in lexicon.values() for way in ways for token in way)
        foreign = Counter({token: n for token, n in listed.items() if tokens.label(token) is None})
        if foreign:
            logger.warning(
                f"This model lacks {counted(len(foreign), 'token')} of the lexicon: "
                f"{commonest(foreign)}. So each word is also spelt as in training."
            )
        usable = {}
        for word, ways in lexicon.items():
            ways = list(map(tokens.separated, ways))
            if foreign or not ways:
                ways += [way for way in tokens.spellings(word) if way not in ways]
            if spelt := list(filter(None, map(self._labels, ways))):
                usable[word] = spelt
        lost = [word for word in lexicon if word not in usable]
        shown = ", ".join(map(repr, lost[:5]))
        require(
            usable,
            f"No word of the {'lexicon' if listed else 'language model'} can be spelt with this "
            f"model's tokens ({' '.join(tokens.names[:12])} ...): it has {shown}. Give words in "
            "the training transcripts' script, or a lexicon= that spells them in those tokens.",
        )
        if lost:
            logger.info(
                f"The model's tokens cannot spell {len(lost):,} of "
                f"{counted(len(lexicon), 'word')}, such as {shown}. The search leaves them out."
            )
        return usable

    # The search

    def _coverage(self, logits: Any) -> float:
        """The share of the sure greedy words that the language model has."""
        greedy = Decoded.of_ctc(logits.argmax(1), self.tokens)
        evidence = evidence_for(greedy.words, greedy, logits)
        sure = (word for word, row in zip(greedy.words, evidence, strict=True) if row[0] >= _SURE)
        texts = (text for word in sure for text in self.tokens.normalise.words(word.text))
        known = [part in self._known for text in texts for part in unspaced_parts(text)]
        return sum(known) / len(known) if known else 1.0

    def _emissions(self, logits: Any, is_last: bool) -> np.ndarray:
        """[frames, tokens]: log probabilities, in which the blank stands for all silent tokens."""
        scores = torch.tensor(np.asarray(logits, np.float32) + self._options.offsets).float()
        scores = scores.log_softmax(1).clamp(min=IMPOSSIBLE)
        scores[:, self.tokens.blank] = scores[:, self.tokens.silent].logsumexp(1)
        # A word ends at its separator, and training leaves the last one out, so a frame adds it.
        ending = torch.full((int(is_last), scores.shape[1]), IMPOSSIBLE)
        ending[:, [n for n in (self.tokens.blank, self._separator) if n is not None]] = 0
        return torch.cat([scores, ending]).numpy()


def _language_model(tokens: Tokens, options: SearchOptions) -> NgramModel | KenlmBinary:
    if not options.lm:
        return NgramModel.without_words()
    text_form = tokens.normalise.only_punctuation_of(tokens.names)
    return open_language_model(options.lm, options.encoding, text_form, _TEXT_ORDER)


def _topology(tokens: Tokens) -> Topology:
    """A token is its own label in any context, and blanks follow it."""
    labels = np.arange(len(tokens.names))
    blanks = np.full_like(labels, tokens.blank)
    return Topology(tokens.blank, labels[None], np.zeros_like(labels), blanks, repeats=True)


def _letter_labels(tokens: Tokens) -> list[int]:
    """What a word outside the language model is spelt with. Phones and word pieces spell none."""
    if tokens.spaced or not tokens.by_letters:
        return []
    marks = (tokens.separator, tokens.surround)
    repeats = {f"<{n + 1}>" for n in range(tokens.replabel)}
    labels = [
        label
        for label, name in enumerate(tokens.names)
        if label != tokens.blank and name not in marks
        if name in repeats or not TAG.fullmatch(name)
    ]
    has_pieces = tokens.separator and any(tokens.separator in tokens.names[n] for n in labels)
    return [] if has_pieces else labels
