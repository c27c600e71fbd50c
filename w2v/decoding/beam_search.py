"""CTC beam search over a lexicon, with a word language model, through flashlight-text.

The library finds only the words of its trie. So that others stay possible, each frame gets two
more columns: one for its likeliest letter, and one for the separator after such letters. A word
spelt in those is <unk> to the language model, and is read off the frames afterwards.
"""

import copy
import logging
import math
from collections import Counter
from typing import Any

import numpy as np

from w2v.decoding.arpa import UNKNOWN
from w2v.decoding.language_model import as_model, load_kenlm, model_words
from w2v.errors import import_extra, require
from w2v.text.lexicon import Lexicon
from w2v.text.normalise import TAG, is_removable
from w2v.text.tokens import Span, Tokens
from w2v.text.transcripts import commonest
from w2v.utils.log import counted

logger = logging.getLogger(__name__)

UNKNOWN_SCORE = -5.0  # log10, for a word outside the language model, before its letters
_LETTER_SCORE = -0.5  # log10, for each frame of such a word's letters
_TEXT_ORDER = 4
_LONGEST_WORD = 200  # tokens; a longer word could overflow the library's recursion
_LONGEST_UNKNOWN = 40  # runs of letters between blanks
_BLOCK_FRAMES = 1000
_PART_FRAMES = 15_000
_NARROW_BEAM = 200
_IMPOSSIBLE = -1e4


class BeamSearch:
    """Without a lexicon, the language model's words are spelt as in training.

    Any other word then has the log10 probability `unknown_score`. None allows none. `offsets`
    [tokens] are added to each frame's logits.
    """

    def __init__(
        self,
        tokens: Tokens,
        lexicon: Lexicon,
        lm: str | None,
        beam: int,
        encoding: str | None = None,
        unknown_score: float | None = UNKNOWN_SCORE,
        offsets: np.ndarray | float = 0.0,
    ) -> None:
        self.tokens = tokens
        self._offsets = offsets
        self.beam = beam
        self._library = import_extra("flashlight.lib.text.decoder", "beam")
        self._separator = tokens.label(tokens.separator) if tokens.separator else None
        self._silence = tokens.blank if self._separator is None else self._separator
        self._any_letter = len(tokens.names)  # the two added columns
        self._closing = self._any_letter + 1
        self._letters = _letter_labels(tokens)
        self._punctuation = {n for n, name in enumerate(tokens.names) if is_removable(name)}
        is_open = lm and not lexicon and self._separator is not None and self._letters
        self._unknown_score = unknown_score if is_open else None
        if lm:
            text_form = tokens.normalise.only_punctuation_of(tokens.names)
            with as_model(lm, encoding, text_form, _TEXT_ORDER) as path:
                in_lm = {name: tokens.normalise(name) for name in model_words(path, encoding)}
                known = dict.fromkeys(word for word in in_lm.values() if len(word.split()) == 1)
                spellings = _spellings(tokens, lexicon or {word: [] for word in known})
                require(
                    any(word in known for word in spellings),
                    f"{lm} has none of the lexicon's words. Give a language model of words.",
                )
                # `The` and `the` are two words to the model, and one in the output.
                names = {name: word for name, word in in_lm.items() if word in spellings}
                names |= {word: word for word in spellings if word not in known}
                names.pop(UNKNOWN, None)
                self._lm = load_kenlm(path, encoding, [*names, UNKNOWN])
            self._words = [*names.values(), UNKNOWN]
        else:
            spellings = _spellings(tokens, lexicon)
            self._lm = self._library.ZeroLM()
            self._words = list(spellings)
        self._scores = [self._unigram(number) for number in range(len(self._words))]
        self._trie = self._build_trie(spellings)

    def __call__(self, logits: np.ndarray, lm_weight: float, word_score: float) -> list[Span]:
        """A long recording is searched in parts, as the library keeps every frame's hypotheses."""
        spans: list[Span] = []
        start = 0
        while start < len(logits):
            end = start + (_PART_FRAMES if self.beam <= _NARROW_BEAM else _PART_FRAMES // 5)
            if end < len(logits):  # cut at the surest gap between words
                last = self._emissions(logits[end - _BLOCK_FRAMES : end], 0.0)
                end += int(last[:, self._silence].argmax()) - _BLOCK_FRAMES
            part = self._search(logits[start:end], lm_weight, word_score)
            spans += [Span(span.text, start + span.start, start + span.end) for span in part]
            start = end
        return spans

    def narrowed(self) -> "BeamSearch":
        """The same with a beam that is cheap enough to try many weights."""
        search = copy.copy(self)
        search.beam = min(self.beam, _NARROW_BEAM)
        return search

    def _search(self, logits: np.ndarray, lm_weight: float, word_score: float) -> list[Span]:
        library = self._library
        columns = logits.shape[1] + 2
        options = library.LexiconDecoderOptions(
            beam_size=self.beam, beam_size_token=min(100, columns), beam_threshold=25.0,
            lm_weight=lm_weight, word_score=word_score, unk_score=-math.inf, sil_score=0.0,
            log_add=False, criterion_type=library.CriterionType.CTC,
        )  # fmt: skip
        special = (self._silence, self.tokens.blank, len(self._words))
        decoder = library.LexiconDecoder(options, self._trie, self._lm, *special, [], False)
        blocks = [logits[at : at + _BLOCK_FRAMES] for at in range(0, len(logits), _BLOCK_FRAMES)]
        # A word ends at its separator, and training leaves the last one out, so a frame adds it.
        if self._separator is not None:
            blocks.append(np.full((1, logits.shape[1]), -100.0))
            blocks[-1][0, self._separator] = 0
        decoder.decode_begin()
        for block in blocks:
            emissions = self._emissions(block, lm_weight)
            decoder.decode_step(emissions.ctypes.data, *emissions.shape)
        decoder.decode_end()
        best = max(decoder.get_all_final_hypothesis(), key=lambda it: it.score, default=None)
        return [] if best is None else self._spans(best, logits)

    def _unigram(self, number: int) -> float:
        return float(self._lm.score(self._lm.start(False), number)[1])

    def _build_trie(self, spellings: Lexicon) -> Any:
        trie = self._library.Trie(self._closing + 1, self._silence)
        # Likeliest first, as the library keeps only six words of one spelling.
        for number in sorted(range(len(self._words)), key=lambda n: -self._scores[n]):
            for way in spellings.get(self._words[number], []):
                trie.insert(self.tokens.packed(way), number, self._scores[number])
        if self._unknown_score is not None:
            for length in range(1, _LONGEST_UNKNOWN + 1):
                labels = [self._any_letter] * length + [self._closing]
                trie.insert(labels, len(self._words) - 1, self._unknown_score)
        trie.smear(self._library.SmearingMode.MAX)
        return trie

    def _emissions(self, logits: np.ndarray, lm_weight: float) -> np.ndarray:
        """[frames, tokens + 2], contiguous float32, since the library reads raw memory."""
        scores = np.asarray(logits, np.float32) + self._offsets
        scores = scores - scores.max(1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(1, keepdims=True))
        scores[:, self.tokens.blank] = np.logaddexp.reduce(scores[:, self.tokens.silent], axis=1)
        extra = np.full((len(scores), 2), _IMPOSSIBLE, np.float32)
        if self._unknown_score is not None:
            extra[:, 0] = scores[:, self._letters].max(1) + lm_weight * _LETTER_SCORE
            # This replaces the model's own score for <unk>, which may be anything down to -100.
            correction = self._unknown_score - self._scores[-1]
            extra[:, 1] = scores[:, self._separator] + lm_weight * correction
        return np.ascontiguousarray(np.concatenate([scores, extra], axis=1))

    def _spans(self, result: Any, logits: np.ndarray) -> list[Span]:
        # Both lists have an extra entry at each end. A word is listed at its last token.
        path = result.tokens[1:]
        frames = len(logits)
        quiet = (self.tokens.blank, self._separator, self._closing)
        spans = []
        start = 0
        for end, word in enumerate(result.words[1:], start=1):
            if word < 0:
                continue
            spoken = [t for t in range(start, min(end, frames)) if path[t] not in quiet]
            spoken = spoken or [min(end, frames) - 1]
            first = spoken[0]
            last = spoken[-1] + 1
            start = end
            text = self._words[word]
            if path[first] == self._any_letter:
                is_letter = np.equal(path[first:last], self._any_letter)
                letters = np.array(self._letters)[logits[first:last, self._letters].argmax(1)]
                path[first:last] = np.where(is_letter, letters, self.tokens.blank).tolist()
                text = "".join(span.text for span in self.tokens.words(path[first:last]))
            heard = [t for t in spoken if path[t] not in self._punctuation] or spoken
            if text:
                spans.append(Span(text, heard[0], heard[-1] + 1))
        return spans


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
    return [] if any(tokens.separator in tokens.names[label] for label in labels) else labels


def _spellings(tokens: Tokens, lexicon: Lexicon) -> Lexicon:
    """The words to search for, with those of their spellings that the model has tokens for."""
    listed = Counter(token for ways in lexicon.values() for way in ways for token in way)
    foreign = Counter({token: n for token, n in listed.items() if tokens.label(token) is None})
    if foreign:
        logger.warning(
            f"This model lacks {counted(len(foreign), 'token')} of the lexicon: "
            f"{commonest(foreign)}. So each word is also spelt as in training."
        )
    usable: Lexicon = {}
    for word, ways in lexicon.items():
        ways = list(map(tokens.separated, ways))
        if foreign or not ways:
            ways += [way for way in tokens.spellings(word) if way not in ways]
        ways = [w for w in ways if len(w) <= _LONGEST_WORD and None not in map(tokens.label, w)]
        if ways:
            usable[word] = ways
    lost = [word for word in lexicon if word not in usable]
    shown = ", ".join(map(repr, lost[:5]))
    require(
        usable,
        f"No word of the {'lexicon' if listed else 'language model'} can be spelt with this "
        f"model's tokens ({' '.join(tokens.names[:12])} ...): it has {shown}. Give words in the "
        "script of the training transcripts, or a lexicon= that spells them in those tokens.",
    )
    if lost:
        logger.info(
            f"The model's tokens cannot spell {len(lost):,} of {counted(len(lexicon), 'word')}, "
            f"such as {shown}. Those are left out of the search."
        )
    return usable
