"""What a corpus's transcripts hold, and what a user should know of their tokens before training."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from w2v.data.index import stable_hash
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.text.normalise import TAG, Normaliser, fold, is_removable
from w2v.utils.log import counted
from w2v.utils.process import heartbeat

_SENTENCES_KEPT = 20_000  # enough for n-grams of phones, and little to hold in memory
_TOKENS_SHOWN = 500  # any alphabet fits, and Chinese does not flood the log
_TURKISH_SHARE = 0.01  # of all letters; Turkish has several times more, and a few names far less
_INNER_CAPITALS_SHARE = 0.1  # names such as McCoy stay far below it


@dataclass
class TranscriptStats:
    words: Counter[str] = field(default_factory=Counter)
    sentences: list[list[str]] = field(default_factory=list)  # all, or an even sample
    upper_case: bool = True
    digest: int = 0  # changes with any transcript, and not with their order
    normalise: Normaliser = fold
    capitalised: Counter[str] = field(default_factory=Counter)  # words with a capital, as written

    @classmethod
    def of(cls, utterances: Iterable[Utterance], normalise: Normaliser = fold) -> "TranscriptStats":
        stats = cls(normalise=normalise)
        every = 1  # the sample has one sentence in this many, chosen by its hash
        sample: list[tuple[int, list[str]]] = []
        for utterance in utterances:
            if not (words := normalise.words(utterance.text)):
                continue
            heartbeat()
            stats.words.update(words)
            stats.upper_case &= utterance.text == str(utterance.text).upper()
            stats.capitalised.update(w for w in str(utterance.text).split() if w != w.lower())
            key = stable_hash(f"{utterance.id} {' '.join(words)}")
            stats.digest = (stats.digest + key) % 2**62
            if key % every == 0:
                sample.append((key, words))
            if len(sample) > _SENTENCES_KEPT:
                every *= 2
                sample = [item for item in sample if item[0] % every == 0]
        require(
            stats.words,
            "The corpus has no transcripts. Give a list with text, such as a table with `path` and "
            "`text` columns, a Kaldi data folder or a LibriSpeech folder. If the text's column has "
            "another heading, give columns.text=HEADING. For a classifier, give task=classify.",
        )
        stats.sentences = [words for _, words in sorted(sample)]
        return stats

    def letters(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for word, count in self.words.items():
            for letter in word:
                counts[letter] += count
        return counts

    def check_case(self) -> None:
        """For a user who chose no normalisation: refuse text that the default would falsify."""
        if doubts := self.doubts():
            insist = f"To lower-case it as it is, set normalise={self.normalise.name}."
            raise W2VError(" ".join([*doubts, insist]))

    def doubts(self) -> list[str]:
        """Sentences on what lower-casing may have lost."""
        if self.normalise.keeps_case:
            return []
        doubts = []
        inner = Counter({w: n for w, n in self.capitalised.items() if _has_inner_capital(w)})
        if inner.total() > _INNER_CAPITALS_SHARE * self.words.total():
            doubts.append(
                f"Many words have a capital after a small letter: {commonest(inner, 3)}. If case "
                "tells letters apart, as in Buckwalter's Arabic or SAMPA, set normalise=none."
            )
        capitals: Counter[str] = Counter()
        for word, count in self.capitalised.items():
            capitals.update({letter: count * word.count(letter) for letter in "I\u0130"})
        letters = self.letters()
        is_turkish = capitals["\u0130"] + letters["\u0131"] > _TURKISH_SHARE * letters.total()
        if is_turkish and capitals["I"] and "turkish" not in self.normalise.steps:
            turkish = Normaliser.from_setting([*self.normalise.steps, "turkish"])
            doubts.append(
                "The capital I is lowered to i, but the text also has Turkish letters. If it is "
                f"Turkish or Azerbaijani, set normalise={turkish.name}."
            )
        return doubts


def _has_inner_capital(word: str) -> bool:
    return any(a.islower() and b.isupper() for a, b in itertools.pairwise(word))


def commonest(counts: Counter[str], shown: int = 8) -> str:
    listed = ", ".join(f"{item!r} ({count})" for item, count in counts.most_common(shown))
    return listed + (", ..." if len(counts) > shown else "")


def listing(tokens: Iterable[str]) -> str:
    """An invisible token is shown by its code."""
    tokens = list(tokens)
    shown = [t if _is_visible(t) else f"U+{ord(t):04X}" for t in tokens[:_TOKENS_SHOWN]]
    hidden = len(tokens) - len(shown)
    return " ".join(shown) + (f" and {hidden} more" if hidden else "")


def unspoken(uses: Counter[str], normalise: Normaliser) -> list[str]:
    """Warnings of punctuation and digits, from how often the transcripts use each letter."""
    warnings = []
    marks = Counter({token: n for token, n in uses.items() if is_removable(token)})
    if marks:
        advice = "They come from tags such as [noise], or from tokens= or lexicon="
        if "punctuation" not in normalise.steps:
            advice = f"normalise={'all' if 'case' in normalise.steps else 'punctuation'} drops them"
        warnings.append(
            f"The tokens include {counted(len(marks), 'punctuation mark')}, learnt and scored as "
            f"letters are: {commonest(marks, 20)}. {advice}."
        )
    if digits := Counter({token: n for token, n in uses.items() if token.isdecimal()}):
        warnings.append(
            f"The tokens include {counted(len(digits), 'digit')}: {commonest(digits, 20)}. Digits "
            "are hard to learn from sound. Write numbers in the transcripts as they are spoken."
        )
    return warnings


def difference(theirs: Iterable[str], ours: Iterable[str], normalise: Normaliser) -> str:
    """How a checkpoint's tokens differ from those of the transcripts."""

    def by_form(tokens: Iterable[str]) -> dict[str, str]:
        form = normalise.with_punctuation()
        return {form(token) or token: token for token in tokens if not TAG.fullmatch(token)}

    old = by_form(theirs)
    new = by_form(ours)
    lacking = [token for form, token in new.items() if form not in old]
    unused = [token for form, token in old.items() if form not in new]
    if not lacking and not unused:
        return "The checkpoint has the same tokens as these transcripts."
    lines = ["The checkpoint's vocabulary differs from the transcripts'."]
    if lacking:
        lines.append(f"  It lacks {counted(len(lacking), 'token')}: {listing(lacking)}")
    if unused:
        lines.append(f"  It has {counted(len(unused), 'token')} that they lack: {listing(unused)}")
    return "\n".join(lines)


def _is_visible(token: str) -> bool:
    return len(token) != 1 or unicodedata.category(token)[0] not in "CZ"
