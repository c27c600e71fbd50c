"""A CTC model's tokens: from words to labels, and from a path of labels back to words."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from w2v.errors import require
from w2v.text.lexicon import MOST_TOKENS, Lexicon
from w2v.text.normalise import TAG, Normaliser, fold, is_removable
from w2v.text.transcripts import TranscriptStats, commonest
from w2v.utils.log import counted

BLANK = "<blank>"
_SILENT = {"<s>", "</s>", "<pad>", "[PAD]", BLANK}


class Span(NamedTuple):
    """A word, over the frames from `start` to before `end`."""

    text: str
    start: int
    end: int


@dataclass
class Tokens:
    names: list[str]  # by label
    blank: int
    separator: str = "|"
    surround: str = ""
    replabel: int = 0  # <1> to <N> repeat the token before them that many times
    aliases: dict[str, int] = field(default_factory=dict)
    lexicon: Lexicon = field(default_factory=dict)
    spaced: bool = False  # each token is written as a word, as a phoneme recogniser's are
    normalise: Normaliser = fold
    longest_first: bool = False  # words are spelt with tokens of several letters too, such as aa1

    @classmethod
    def of(cls, vocabulary: Mapping[str, Any]) -> "Tokens":
        return cls(**vocabulary["tokens"], normalise=Normaliser.of(vocabulary))

    def stored(self) -> dict[str, Any]:
        """Their part of a vocabulary."""
        values = asdict(self)
        del values["normalise"]
        # A resume compares vocabularies, and a flag that is off must equal one that is absent.
        for flag in ("spaced", "longest_first"):
            if not values[flag]:
                del values[flag]
        return {"tokens": values} | self.normalise.stored()

    @classmethod
    def build(
        cls,
        stats: TranscriptStats,
        listed: list[list[str]] | None,
        lexicon: Lexicon,
        separator: str,
        surround: str,
        replabel: int,
    ) -> "Tokens":
        """From a token file's rows, or else from whatever spells the transcripts."""
        normalise = stats.normalise
        if listed is None:
            used = {token for spellings in lexicon.values() for s in spellings for token in s}
            if is_by_letters(lexicon, separator):
                known = set(map(normalise.with_punctuation(), used))
                used |= {letter for letter in stats.letters() if letter not in known}
            listed = [[token] for token in sorted((used | {separator, surround}) - {""})]
        listed = [row for row in listed if row[0] != BLANK]  # ESPnet's files list the blank
        _check_count(len(listed))
        names = [row[0] for row in listed] + [f"<{n + 1}>" for n in range(replabel)] + [BLANK]
        aliases = {alias: label for label, row in enumerate(listed) for alias in row[1:]}
        blank = len(names) - 1
        tokens = cls(
            names, blank, separator, surround, replabel, aliases, lexicon, False, normalise
        )
        near = ", ".join(repr(name) for name in names[:-1] if not name.isalnum())[:80]
        for key, token in (("word_separator", separator), ("surround", surround)):
            require(
                not token or token in tokens.labels or any(token in name for name in names[:-1]),
                f"task.{key}={token!r} is not among the tokens. Add it to the token file, or set "
                f"task.{key} to the one that it has{f', perhaps {near}' if near else ''}.",
            )
        return tokens.with_longest_first()

    def with_longest_first(self) -> "Tokens":
        """The same, spelling each word with the longest tokens that fit, as transformers does."""
        return replace(self, longest_first=bool(self._long_tokens()))

    def extended(
        self, stats: TranscriptStats, listed: list[list[str]] | None, lexicon: Lexicon
    ) -> "Tokens":
        """These tokens with their labels, and then the new ones of a token file or of the text."""
        known = replace(self, lexicon=lexicon, normalise=stats.normalise)
        if listed is None:
            ways = [way for spellings in lexicon.values() for way in spellings]
            ways += [way for word in stats.words for way in known.spellings(word)]
            wanted = sorted({token for way in ways for token in way} - {""})
        else:
            wanted = [row[0] for row in listed]
        new = [name for name in wanted if known.label(name) is None and name not in _SILENT]
        names = self.names + [name for name in new if name != self.names[self.blank]]
        _check_count(len(names))
        tokens = replace(known, names=names)
        labels = {alias: tokens.label(row[0]) for row in listed or [] for alias in row[1:]}
        aliases = self.aliases | {alias: n for alias, n in labels.items() if n is not None}
        return replace(tokens, aliases=aliases)

    def are_among(self, names: Iterable[str]) -> bool:
        """Whether `names` has each of these tokens, apart from the blank and tags such as <unk>."""
        named = {self.blank, *map(self.label, names)}
        return all(label in named or TAG.fullmatch(name) for label, name in enumerate(self.names))

    @functools.cached_property
    def labels(self) -> dict[str, int]:
        exact = {name: label for label, name in enumerate(self.names) if label != self.blank}
        exact = self.aliases | exact
        return {self._fold(name) or name: label for name, label in exact.items()} | exact

    @functools.cached_property
    def by_letters(self) -> bool:
        """False for phones, where the letters of a missing word would be taken for sounds."""
        return is_by_letters(self.lexicon, self.separator)

    @property
    def silent(self) -> list[int]:
        """The blank, and labels that are never written. fairseq uses <s> as its blank."""
        return [n for n, name in enumerate(self.names) if n == self.blank or name in _SILENT]

    def spellings(self, word: str) -> list[list[str]]:
        """With the separator. A word that the lexicon lacks is spelt by its letters."""
        ways = self.lexicon.get(word) or ([self._letters(word)] if self.by_letters else [])
        return [self.separated(spelling) for spelling in ways]

    def separated(self, spelling: list[str]) -> list[str]:
        has_one = spelling[0].startswith(self.separator) or spelling[-1].endswith(self.separator)
        return spelling if has_one or self.spaced else [*spelling, self.separator]

    def label(self, token: str) -> int | None:
        return self.labels.get(token if token in self.labels else self._fold(token))

    def unknown(self, word: str) -> list[str]:
        """The tokens that a word needs and the model lacks; the word, if it has no spelling."""
        spellings = self.spellings(word)
        if self._holds_separator(word):
            return [self.separator]
        return [t for t in spellings[0] if self.label(t) is None] if spellings else [word]

    def encode(self, words: list[str]) -> list[int]:
        """The labels of a transcript. None of its words may have anything `unknown`."""
        spelt = [token for word in words for token in self.spellings(word)[0]]
        if spelt[-1:] == [self.separator]:
            spelt.pop()
        if self.surround and spelt:
            spelt = [self.surround, *spelt, self.surround]
        return self.packed(spelt)

    def packed(self, spelt: list[str]) -> list[int]:
        """The labels of these tokens, with a replabel in place of each run of repeats."""
        labels: list[int] = []
        for label, run in itertools.groupby(map(self.label, spelt)):
            assert label is not None
            count = len(list(run))
            while count:
                repeats = min(count - 1, self.replabel)
                labels += [label, self.labels[f"<{repeats}>"]] if repeats else [label]
                count -= 1 + repeats
        return labels

    def emitted(self, path: Sequence[int]) -> list[tuple[int, int, int]]:
        """(label, start, end) for each run of a frame-by-frame path, without the blanks."""
        runs = []
        start = 0
        for label, run in itertools.groupby(path):
            end = start + len(list(run))
            if label != self.blank:
                runs.append((label, start, end))
            start = end
        return runs

    def words(self, path: Sequence[int]) -> list[Span]:
        """Greedy decoding: the words that a frame-by-frame path of labels spells."""
        words = []
        for parts in filter(None, self.parts_by_word(path)):
            # Punctuation has no sound, and may be written long after its word.
            heard = [part for part in parts if not is_removable(part.text)] or parts
            words.append(Span(self._word(parts), heard[0].start, heard[-1].end))
        return words

    def uses(self, stats: TranscriptStats) -> Counter[str]:
        """How often the transcripts need each token that is a letter of their words."""
        if not self.by_letters:
            return Counter()
        marks = (self.separator, self.surround)
        letters = stats.letters().items()
        return Counter({c: n for c, n in letters if c in self.labels and c not in marks})

    def mismatches(self, stats: TranscriptStats) -> list[str]:
        """Sentences on where the tokens, the lexicon and the transcripts do not fit."""
        missing = Counter({w: n for w, n in stats.words.items() if w not in self.lexicon})
        unknown: Counter[str] = Counter()
        for word, count in stats.words.items():
            unknown.update(dict.fromkeys(self.unknown(word) if self.spellings(word) else (), count))
        separated = Counter({w: n for w, n in stats.words.items() if self._holds_separator(w)})
        unknown.pop(self.separator, None)
        strays = Counter(
            token
            for spellings in self.lexicon.values()
            for token in itertools.chain(*spellings)
            if self.label(token) is None
        )
        outcome = "spelt by letter" if self.by_letters else "whose utterances are rejected"
        about_separator = (
            f"whose utterances are rejected because {self.separator!r} is the word separator. Set "
            "task.word_separator to a sign that the text lacks, or drop a | with normalise=all"
        )
        problems = {
            ("The lexicon lacks", "word", outcome): missing if self.lexicon else None,
            ("The transcripts have", "unknown token", "whose utterances are rejected"): unknown,
            ("The transcripts have", "word", about_separator): separated,
            ("The token file lacks", "token", "which the lexicon uses"): strays,
        }
        return [
            f"{subject} {counted(len(counts), noun)}, {result}: {commonest(counts)}"
            for (subject, noun, result), counts in problems.items()
            if counts
        ]

    @functools.cached_property
    def _fold(self) -> Normaliser:
        return self.normalise.with_punctuation()

    def _holds_separator(self, word: str) -> bool:
        return bool(self.separator) and self.separator in word and word not in self.lexicon

    def _letters(self, word: str) -> list[str]:
        """In the form that the tokens have them: composed, in parts, or only as capitals."""
        if self.spaced or (TAG.fullmatch(word) and word in self.labels):
            return [word]
        spelling: list[str] = []
        for letter in self._letter.findall(word):
            forms = ([letter], list(unicodedata.normalize("NFD", letter)), [letter.upper()])
            known = (form for form in forms if all(part in self.labels for part in form))
            spelling += next(known, [letter])
        return spelling

    @functools.cached_property
    def _letter(self) -> re.Pattern[str]:
        """Matches one token's worth of a word."""
        # Some letters have no composed form, such as Devanagari's with a nukta.
        names = [name for name in self.names if _is_one_letter(name)]
        names += self._long_tokens() if self.longest_first else []
        forms = sorted({self._fold(name) for name in names}, key=len, reverse=True)
        longer = [re.escape(form) for form in forms if len(form) > 1]
        return re.compile("|".join([*longer, "."]), re.DOTALL)

    def _long_tokens(self) -> list[str]:
        """The tokens of several letters that can stand inside a word."""
        if self.spaced or not self.by_letters:
            return []
        return [
            name
            for label, name in enumerate(self.names)
            if not (_is_one_letter(name) or TAG.fullmatch(name))
            if label != self.blank and name != self.surround
            if not (self.separator and self.separator in name)
        ]

    def parts_by_word(self, path: Sequence[int]) -> list[list[Span]]:
        words: list[list[Span]] = [[]]
        for label, start, end in self.emitted(path):
            name = self.names[label]
            if self.replabel and (repeat := re.fullmatch(r"<(\d+)>", name)):
                repeated = [Span(part.text, start, end) for part in words[-1][-1:]]
                words[-1] += repeated * int(repeat[1])
            elif name == self.surround:
                words.append([])
            elif self.spaced:
                if name not in _SILENT and name != self.separator:
                    words.append([Span(name, start, end)])
            elif name not in _SILENT:
                # A word piece may hold the separator, which then starts or ends a word.
                first, *others = name.split(self.separator) if self.separator else [name]
                words[-1] += [Span(first, start, end)] if first else []
                words += [[Span(text, start, end)] if text else [] for text in others]
        return words

    def _word(self, parts: list[Span]) -> str:
        spelling = tuple(part.text for part in parts)
        if self.spaced:
            return spelling[0]
        joined = ("" if self.by_letters else "-").join(spelling)
        return self._spelt_as.get(spelling) or self._fold(joined)

    @functools.cached_property
    def _spelt_as(self) -> dict[tuple[str, ...], str]:
        """The word for each spelling. Where words sound alike, it is the lexicon's first."""
        return {
            tuple(token for token in spelling if token != self.separator): word
            for word, spellings in reversed(self.lexicon.items())
            for spelling in spellings
        }


def _check_count(count: int) -> None:
    require(
        count <= MOST_TOKENS,
        f"The recogniser would have {count:,} tokens, and the limit is {MOST_TOKENS:,}. Give a "
        "lexicon= that spells the words in fewer.",
    )


def _is_one_letter(token: str) -> bool:
    return all(unicodedata.category(mark).startswith("M") for mark in token[1:])


def is_by_letters(lexicon: Lexicon, separator: str) -> bool:
    """Whether most words are spelt as they are written, and so not in phones."""
    literal = sum(
        fold("".join(spellings[0])).replace(separator, "") == fold(word)
        for word, spellings in lexicon.items()
    )
    return 2 * literal >= len(lexicon)
