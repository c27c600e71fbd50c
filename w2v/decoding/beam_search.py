"""CTC beam search, with a language model of words, a lexicon or hotwords."""

import itertools
import logging
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from w2v.decoding import viterbi
from w2v.decoding.confidence import evidence_for
from w2v.decoding.hotwords import BONUS, read_hotwords
from w2v.decoding.language_model import KenlmBinary, is_kenlm_binary, lm_path, load_ngrams
from w2v.decoding.ngrams import NOT_WORDS, START, UNKNOWN, NgramModel
from w2v.decoding.search import UNKNOWN_SCORE, Decoded, SearchOptions
from w2v.decoding.viterbi import NONE, ROOT
from w2v.decoding.word_graph import Spelling, WordGraph
from w2v.errors import require
from w2v.text.lexicon import Lexicon
from w2v.text.normalise import TAG, UNSPACED, unspaced_parts
from w2v.text.tokens import Span, Tokens
from w2v.text.transcripts import commonest
from w2v.utils.log import counted
from w2v.utils.process import heartbeat

logger = logging.getLogger(__name__)

_TEXT_ORDER = 4
_MARGIN = 20.0  # nats behind the best hypothesis
_LETTER_SCORE = -0.8  # log10, for each letter of a word outside the language model
_WINDOW_FRAMES = 2000  # a long recording's path is settled this many at a time
_LOOKAHEAD_FRAMES = 200
_IMPOSSIBLE = -1e3
_SURE = 0.9  # a greedy word with a lower raw confidence may be misspelt, and so proves no gap
_COVERAGE_POWER = 6  # a model that has half of the words then counts for next to nothing


class BeamSearch:
    """Without a lexicon, the words are the language model's, spelt as in training.

    Any other word then has the log10 probability `unknown_score`, plus that of its letters.
    With hotwords alone, any sequence of tokens is allowed, as in greedy decoding.
    """

    def __init__(self, tokens: Tokens, options: SearchOptions) -> None:
        self.tokens = tokens
        self._options = options
        self._letters = _letter_labels(tokens)
        unspaced = sum(bool(UNSPACED.match(tokens.names[label])) for label in self._letters)
        self._is_unspaced = 2 * unspaced > len(self._letters)
        self._separator = tokens.label(tokens.separator) if tokens.separator else None
        self._ends_words = self._separator is not None and not self._is_unspaced
        self._lm = _language_model(tokens, options)
        self._unigrams = self._lm.unigrams()
        # `The` and `the` are two words to the model, and one in the output.
        self._numbers: dict[str, list[int]] = defaultdict(list)
        for number, name in list(enumerate(self._lm.words))[len(NOT_WORDS) :]:
            if len(words := tokens.normalise.words(name)) == 1:
                self._numbers[words[0]].append(number)
        self._known = {part for word in self._numbers for part in unspaced_parts(word)}

        graph = WordGraph()
        for mark in (self._separator, tokens.label(tokens.surround)):
            if mark is not None:
                graph.add_arc(ROOT, mark, ROOT)
        lexicon = options.read_lexicon(tokens.normalise)
        self._is_free = not (options.lm or lexicon)
        can_spell = bool(self._letters) and (self._ends_words or self._is_unspaced)
        self._is_open = can_spell and not lexicon and options.unknown_score is not None
        spellings = {} if self._is_free else self._add_words(graph, lexicon)
        if self._is_free:
            self._add_any_tokens(graph)
        elif self._is_open:
            self._add_unknown_words(graph)
        self._add_hotwords(graph, spellings)
        self._graph, self._texts = graph.packed()

    def __call__(self, logits: Any, lm_weight: float, word_score: float) -> Decoded:
        if self._options.weighs_by_coverage and self._is_open and not self._is_free:
            lm_weight *= self._coverage(logits) ** _COVERAGE_POWER
        path, leads = self._best_path(logits, float(lm_weight), float(word_score))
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

    def _add_words(self, graph: WordGraph, lexicon: Lexicon) -> dict[str, list[list[int]]]:
        spellings = self._spellings(lexicon or {word: [] for word in self._numbers})
        require(
            not self._options.lm or any(word in self._numbers for word in spellings),
            f"{self._options.lm} has none of the lexicon's words. Give a language model of words.",
        )
        for word, ways in spellings.items():
            for number, labels in itertools.product(self._numbers.get(word, [UNKNOWN]), ways):
                graph.add_phrase([Spelling(word, labels, number, self._unigrams[number])])
        return spellings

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

    def _add_hotwords(self, graph: WordGraph, spellings: dict[str, list[list[int]]]) -> None:
        def spell(word: str) -> list[int] | None:
            trained = filter(None, map(self._labels, self.tokens.spellings(word)))
            return next(itertools.chain(spellings.get(word, []), trained), None)

        def spelling(word: str) -> Spelling:
            number = self._numbers.get(word, [UNKNOWN])[0]
            is_unknown = self._options.lm and number == UNKNOWN
            correction = UNKNOWN_SCORE - self._unigrams[UNKNOWN] if is_unknown else 0.0
            return Spelling(word, spell(word) or [], number, self._unigrams[number], correction)

        hotwords = read_hotwords(self._options, self.tokens.normalise, spell)
        for phrase, weight in hotwords.items():
            parts = list(map(spelling, phrase))
            graph.add_phrase(parts, weight * BONUS * sum(len(part.labels) for part in parts))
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

    def _best_path(
        self, logits: Any, lm_weight: float, word_score: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """[T + 1] each, as `viterbi.best_path` gives them."""
        binding = 0
        if isinstance(self._lm, KenlmBinary):
            self._lm.forget_states()
            binding = id(self._lm)
            viterbi.bindings[binding] = self._lm
        scoring = (_MARGIN, lm_weight, word_score, binding)
        settings = viterbi.Settings(self.tokens.blank, self._options.beam, *scoring)
        last = np.zeros(1, viterbi.HYPOTHESIS)
        last["label"] = self.tokens.blank
        _, last["state"] = viterbi.advance(self._lm.rows, binding, 0, START)
        parts = []
        for start in itertools.count(0, _WINDOW_FRAMES):
            heartbeat()
            end = start + _WINDOW_FRAMES + _LOOKAHEAD_FRAMES
            is_last = end >= len(logits)
            emissions = self._emissions(logits[start:end], is_last)
            found = viterbi.best_path(
                emissions, last, is_last, self._graph, self._lm.rows, settings
            )
            parts.append([column[: None if is_last else _WINDOW_FRAMES] for column in found])
            if is_last:
                break
            last = parts[-1][0][-1:]
        path, leads = map(np.concatenate, zip(*parts, strict=True))
        return path, leads

    def _emissions(self, logits: Any, is_last: bool) -> np.ndarray:
        """[frames, tokens]: log probabilities, in which the blank stands for all silent tokens."""
        scores = torch.tensor(np.asarray(logits, np.float32) + self._options.offsets).float()
        scores = scores.log_softmax(1).clamp(min=_IMPOSSIBLE)
        scores[:, self.tokens.blank] = scores[:, self.tokens.silent].logsumexp(1)
        # A word ends at its separator, and training leaves the last one out, so a frame adds it.
        ending = torch.full((int(is_last), scores.shape[1]), _IMPOSSIBLE)
        ending[:, [n for n in (self.tokens.blank, self._separator) if n is not None]] = 0
        return torch.cat([scores, ending]).numpy()


def _language_model(tokens: Tokens, options: SearchOptions) -> NgramModel | KenlmBinary:
    if not options.lm:
        return NgramModel.without_words()
    if is_kenlm_binary(path := lm_path(options.lm)):
        return KenlmBinary(path)
    text_form = tokens.normalise.only_punctuation_of(tokens.names)
    return load_ngrams(options.lm, options.encoding, text_form, _TEXT_ORDER)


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
