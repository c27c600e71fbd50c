"""From a word as people write it to the outputs that a recogniser gives for it."""

import itertools
import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from w2v.decoding.chain import SILENCE, ChainUnits
from w2v.text.lexicon import Lexicon
from w2v.text.normalise import TAG, UNSPACED, Normaliser, is_removable
from w2v.text.tokens import Span, Tokens

_LONGEST_NUMBER = 15  # characters
Outputs = tuple[int, ...]  # any one of them will do


class Unit(NamedTuple):
    """A token or a phone."""

    first: Outputs  # for its first frames
    rest: Outputs  # for those after them, if there are any


Spelt = list[Unit | None]  # None is speech of which nothing is known, such as a number


class Speller(ABC):
    pause: Outputs  # what the recogniser gives where nothing is said
    is_peaky: bool  # it marks a moment within each sound, as CTC does, and not the whole sound
    _by_letters: bool  # false where a word's letters are no guide to its units

    def __init__(self, vocabulary: Mapping[str, Any]) -> None:
        self._normalise = Normaliser.of(vocabulary)
        self._plain = Normaliser.from_setting([*self._normalise.steps, "punctuation"])
        self._known: dict[str, Spelt] = {}

    def __call__(self, written: str) -> Spelt:
        """Empty for what is not spoken, such as a dash."""
        if written not in self._known:
            units = self._whole(self._normalise(written))
            if units is None:  # try again without its punctuation, which may split the word
                units = [unit for part in self._plain.words(written) for unit in self._part(part)]
            # Several unknown units in a row become one.
            runs = itertools.groupby(units, lambda unit: unit is None)
            self._known[written] = [
                u for unknown, run in runs for u in ([None] if unknown else run)
            ]
        return self._known[written]

    def heard_words(self, path: list[int]) -> list[Span]:
        """The words in the best output of each frame, if the recogniser marks where they end."""
        return []

    @abstractmethod
    def _whole(self, word: str) -> Spelt | None:
        """None unless the recogniser has a spelling for all of it."""

    def _part(self, word: str) -> Spelt:
        if not any(unicodedata.category(c)[0] in "LNS" or c in "%&@#" for c in word):
            return []
        for form in (word, word.strip("'"), simplified(word)):
            if form and (units := self._whole(form)):
                return units
        # The letters of 27th or £5m say little of how it sounds.
        is_number = len(word) <= _LONGEST_NUMBER and any(map(str.isdigit, word))
        if is_number or TAG.fullmatch(word) or not self._by_letters:
            return [None]
        return [unit for letter in word for unit in self._letter(letter)]

    def _letter(self, letter: str) -> Spelt:
        for form in (letter, simplified(letter)):
            if form and (units := self._whole(form)) is not None:
                return units
        return [] if unicodedata.category(letter)[0] in "MC" or letter == "'" else [None]


class CtcSpeller(Speller):
    is_peaky = True

    def __init__(self, vocabulary: Mapping[str, Any], lexicon: Lexicon) -> None:
        super().__init__(vocabulary)
        trained = Tokens.of(vocabulary)
        self._tokens = tokens = replace(trained, lexicon=trained.lexicon | lexicon)
        marks = (tokens.separator, tokens.surround)
        unspoken = (n for n, name in enumerate(tokens.names) if name in marks or is_removable(name))
        self.pause = tuple(sorted({*tokens.silent, *unspoken}))
        self._by_letters = trained.by_letters
        # A transcript's capitals need not be the recogniser's.
        self._alike: dict[str, Outputs] = defaultdict(tuple)
        for label, name in enumerate(tokens.names):
            self._alike[self._without_case(name)] += (label,)

    def heard_words(self, path: list[int]) -> list[Span]:
        if not self._tokens.separator:
            return []
        return [word for word in self._tokens.words(path) if not UNSPACED.search(word.text)]

    def _whole(self, word: str) -> Spelt | None:
        tokens = self._tokens
        if not word or " " in word:
            return None
        for form in dict.fromkeys([word, word.lower(), word.upper()]):
            if not tokens.unknown(form):
                spelt = [token for token in tokens.spellings(form)[0] if token != tokens.separator]
                labels = [label for label in tokens.packed(spelt) if label not in self.pause]
                names = (self._without_case(tokens.names[label]) for label in labels)
                return [Unit(self._alike[name], self.pause) for name in names]
        return None

    def _without_case(self, name: str) -> str:
        return name.lower() if self._by_letters and not self._tokens.spaced else name


class ChainSpeller(Speller):
    """By a word's first pronunciation, with each phone in any context."""

    is_peaky = False

    def __init__(self, vocabulary: Mapping[str, Any], lexicon: Lexicon) -> None:
        super().__init__(vocabulary)
        self._units = ChainUnits(**vocabulary["units"])
        self._lexicon = lexicon
        self._by_letters = not self._units.lexicon
        firsts: dict[int, Outputs] = defaultdict(tuple)
        for number, (_, phone) in enumerate(self._units.units()):
            firsts[phone] += (2 * number,)
        self._phones = {
            phone: Unit(pdfs, tuple(pdf + 1 for pdf in pdfs)) for phone, pdfs in firsts.items()
        }
        self.pause = self._phones[SILENCE].first + self._phones[SILENCE].rest

    def _whole(self, word: str) -> Spelt | None:
        lexicon = self._lexicon if word in self._lexicon else None
        if self._by_letters and any(map(is_removable, word)):
            return None
        ways = self._units.pronunciations(word, lexicon) if word else []
        return [self._phones[phone] for phone in ways[0]] if ways else None


def simplified(text: str) -> str:
    """Without accents and ligatures: é is e, and ß is ss."""
    parts = unicodedata.normalize("NFKD", text.casefold())
    return "".join(part for part in parts if not unicodedata.combining(part))
