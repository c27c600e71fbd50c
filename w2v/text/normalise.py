"""One spelling for text that only looks or is stored differently."""

import dataclasses
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from w2v.errors import require

# "marks" are the punctuation that Unicode's categories miss. A user gets them with "punctuation".
STEPS = ("case", "turkish", "punctuation", "marks", "tags")
NORMALISE_HELP = (
    "what text loses: case, punctuation, tags, all, none, or turkish (case, by its rules)"
)
TAG = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]")  # as <unk> and [noise] are
# Scripts without spaces. Unicode lets a line break inside their runs for that reason.
UNSPACED = regex.compile(r"[\p{Line_Break=SA}\p{Line_Break=ID}\p{Line_Break=CJ}\p{Han}\p{Tibetan}]")
_UNSPACED_PART = regex.compile(rf"(?={UNSPACED.pattern})\X|(?:(?!{UNSPACED.pattern}).)+")

# Typographic apostrophes, and marks that have no sound and no width. The joiners are kept, as
# they are part of Persian and Indic spelling.
_REPLACED = str.maketrans("\u2018\u2019", "''", "\u00ad\u200b\u200e\u200f\u2060\ufeff")
_DOT_ABOVE = "\u0307"  # which str.lower leaves after the i of a dotted capital
_DOTTED_I = "\u0130"
_DOTLESS_I = "\u0131"
_TAG_OR_SIGN = re.compile(rf"{TAG.pattern}|[^\w\s]|_")
_SPOKEN = "%&@#"  # punctuation to Unicode, but read aloud
_INSIDE_WORDS = "'\u00b7\u05f3\u05f4"  # the apostrophe, Catalan's dot and Hebrew's two marks
# Unicode counts some marks as letters of their word, as it does Armenian's question mark.
_WORD_MARK = regex.compile(r"[\p{P}&&\p{Word_Break=ALetter}]", regex.V1)
_BAR = "|"  # a symbol to Unicode, but people type it for the danda, the full stop of Indic scripts
_SHORT_FOR = {"all": ["case", "punctuation", "tags"], "none": []}
_OF_PUNCTUATION = ("punctuation", "marks", "tags")


@dataclass(frozen=True)
class Normaliser:
    """Called with text, gives composed Unicode with single spaces, after its `steps`."""

    steps: tuple[str, ...] = ("case",)
    kept: str = ""  # characters that a vocabulary tells apart, and that are left as they are
    kept_tags: tuple[str, ...] = ()  # likewise, the tags that are tokens

    @classmethod
    def from_setting(cls, value: Any, has_lexicon: bool = False) -> "Normaliser":
        """From `normalise=`: a name, a list of names, or None for the default."""
        if value is None:
            # A lexicon says what the words are, and "well-known" or "[noise]" may be among them.
            value = "case" if has_lexicon else "all"
        names = list(map(str, value if isinstance(value, list | tuple) else [value]))
        steps = {step for name in names for step in _SHORT_FOR.get(name, [name])}
        require(
            steps <= set(STEPS),
            f"normalise={value} is unknown. Choose case, punctuation, tags, all (those three), "
            "none or turkish, or several, as in [turkish,punctuation].",
        )
        if "turkish" in steps:
            steps.add("case")
        if "punctuation" in steps:
            steps.add("marks")
        return cls(tuple(step for step in STEPS if step in steps))

    @classmethod
    def of(cls, vocabulary: Mapping[str, Any]) -> "Normaliser":
        """The normalisation that a recogniser or a run remembers."""
        if not (stored := vocabulary.get("normalisation")):
            return cls()
        return cls(tuple(stored["steps"]), stored["kept"], tuple(stored.get("kept_tags", ())))

    def stored(self) -> dict[str, Any]:
        """Its part of a vocabulary."""
        values = {"steps": list(self.steps), "kept": self.kept}
        if self.kept_tags:
            values["kept_tags"] = list(self.kept_tags)
        return {"normalisation": values}

    def __call__(self, text: str) -> str:
        parts = self._kept.split(_composed(text)) if self.kept else [_composed(text)]
        parts[::2] = map(self._folded, parts[::2])  # the parts between are the kept characters
        text = _composed("".join(parts))
        if "tags" in self.steps:
            text = TAG.sub(lambda tag: tag[0] if tag[0].lower() in self.kept_tags else " ", text)
        if "punctuation" in self.steps:
            text = _TAG_OR_SIGN.sub(self._unpunctuated, text)
        return " ".join(text.split())

    def words(self, text: str | None) -> list[str]:
        return self(text or "").split()

    def upper(self, text: str) -> str:
        return (text.replace("i", _DOTTED_I) if "turkish" in self.steps else text).upper()

    def for_other_tokens(self) -> "Normaliser":
        """For a new vocabulary, which has no `kept`: if case was kept in any way, it still is."""
        if not self.keeps_case:
            return Normaliser(self.steps)
        return Normaliser(tuple(step for step in self.steps if step in _OF_PUNCTUATION))

    def with_punctuation(self) -> "Normaliser":
        """The same, but for leaving all punctuation and tags in."""
        steps = tuple(step for step in self.steps if step not in _OF_PUNCTUATION)
        return dataclasses.replace(self, steps=steps)

    def only_punctuation_of(self, tokens: Iterable[str]) -> "Normaliser":
        """The same, but for dropping the punctuation that these tokens cannot spell."""
        signs = {token for token in tokens if is_removable(token) or token in (_DOT_ABOVE, _BAR)}
        steps = {*self.steps, "punctuation"}
        if "punctuation" not in self.steps:
            steps.add("marks")
        return dataclasses.replace(
            self,
            steps=tuple(step for step in STEPS if step in steps),
            kept="".join(sorted(signs | set(self.kept))),
        )

    def for_scoring(self, tokens: Iterable[str]) -> "Normaliser":
        """A mark or a tag that a model with these tokens cannot write is no error of its own."""
        tokens = list(tokens)
        scoring = self if "punctuation" in self.steps else self.only_punctuation_of(tokens)
        if "tags" in self.steps or {"<", "["} & set(tokens):  # it can spell a tag by its letters
            return scoring
        return dataclasses.replace(scoring, steps=(*scoring.steps, "tags"), kept_tags=_tags(tokens))

    def continues(self, stored: "Normaliser") -> bool:
        """Whether a run with the `stored` one can resume under this setting, keeping its own.

        A setting may stand for more steps than the run stored, and its tokens may have brought in
        Turkish case.
        """
        asked = set(self.steps) - ({"marks", "tags"} - set(stored.steps))
        return asked in (set(stored.steps), set(stored.steps) - {"turkish"})

    def keeping(self, tokens: Iterable[str]) -> "Normaliser":
        """The same, but for leaving whatever these tokens need in order to stay apart."""
        tokens = list(tokens)
        names = {_composed(token) for token in tokens if token.strip() and not TAG.fullmatch(token)}
        if {"I", _DOTTED_I} <= names and "i" not in names and self._needs_language:
            return Normaliser.from_setting([*self.steps, "turkish"]).keeping(tokens)
        alike = defaultdict(set)
        for name in names:
            alike[self._inside_word(name)].add(name)
        at_risk = [same for form, same in alike.items() if not form or len(same) > 1]
        lost = "".join(name for same in at_risk for name in same)
        kept = {letter for letter in lost if self._inside_word(letter) != letter}
        if any(map(str.isupper, kept)):  # if case tells some letters apart, all capitals are kept
            kept |= set(filter(str.isupper, "".join(names)))
        kept |= {_DOT_ABOVE} & names
        kept_tags = _tags(tokens) if "tags" in self.steps else ()
        return Normaliser(self.steps, "".join(sorted(kept)), kept_tags)

    @property
    def name(self) -> str:
        """As `normalise=` gives it."""
        implied = ("marks", "case") if "turkish" in self.steps else ("marks",)
        steps = [step for step in self.steps if step not in implied]
        short = next((name for name, named in _SHORT_FOR.items() if named == steps), None)
        return short or (steps[0] if len(steps) == 1 else f"[{','.join(steps)}]")

    @property
    def keeps_case(self) -> bool:
        return "case" not in self.steps or any(map(str.isupper, self.kept))

    def __str__(self) -> str:
        done = ["without regard to case" if "case" in self.steps else "in its own case"]
        done.append("without punctuation" if "punctuation" in self.steps else "with punctuation")
        done += ["without tags"] if "tags" in self.steps else []
        text = f"Text is learnt and scored {', '.join(done)} (normalise={self.name})."
        if not self.keeps_case:
            text += " Output is in upper case if all the training text was, or else in lower case."
        if self.kept:
            text += f" These stay as they are, because they are tokens: {self.kept[:80]!r}."
        return text

    @property
    def _needs_language(self) -> bool:
        return "case" in self.steps and "turkish" not in self.steps

    @functools.cached_property
    def _kept(self) -> re.Pattern[str]:
        return re.compile(f"([{re.escape(self.kept)}]+)")

    def _inside_word(self, name: str) -> str:
        """What becomes of a token between two other characters of a word."""
        return self(f"0{name}0")[1:-1].strip()

    def _folded(self, text: str) -> str:
        text = text.translate(_REPLACED)
        if "turkish" in self.steps:
            return text.replace("I", _DOTLESS_I).replace(_DOTTED_I, "i").lower()
        if "case" in self.steps:
            return (text if _DOT_ABOVE in self.kept else text.replace(_DOTTED_I, "i")).lower()
        return text

    def _unpunctuated(self, match: re.Match[str]) -> str:
        sign = match[0]
        text = match.string
        at = match.start()
        is_mark = len(sign) == 1 and (
            is_punctuation(sign) or (sign == _BAR and "marks" in self.steps)
        )
        if not is_mark or sign in self.kept + _SPOKEN:
            return sign
        sides = text[at - 1 : at] + text[at + 1 : at + 2]
        in_word = len(sides) == 2 and all(unicodedata.category(c)[0] in "LMN" for c in sides)
        if sign in _INSIDE_WORDS and in_word:
            return sign
        if "marks" in self.steps and _WORD_MARK.match(sign):
            return ""
        # Scripts with full-width punctuation put no spaces between words.
        return "" if unicodedata.east_asian_width(sign) in "FW" else " "


def unspaced_parts(word: str) -> list[str]:
    """Each character of a script without spaces stands alone. Any other word stays whole."""
    return _UNSPACED_PART.findall(word)


def is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def is_removable(token: str) -> bool:
    """Whether `normalise=punctuation` would take it out of every word."""
    return len(token) == 1 and is_punctuation(token) and token not in _SPOKEN + _INSIDE_WORDS


def _tags(tokens: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({token.lower() for token in tokens if TAG.fullmatch(token)}))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


fold = Normaliser()
words_of = fold.words
