"""What a corpus's transcripts hold."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from w2v.data.index import stable_hash
from w2v.data.utterance import Utterance
from w2v.errors import require
from w2v.text.normalise import Normaliser, fold
from w2v.utils.heartbeat import heartbeat

_SENTENCES_KEPT = 20_000
_INNER_CAPITALS_SHARE = 0.1  # names such as McCoy stay far below it


@dataclass
class TranscriptStats:
    words: Counter[str] = field(default_factory=Counter)
    sentences: list[list[str]] = field(default_factory=list)  # all, or an even sample
    upper_case: bool = True
    digest: int = 0  # changes with any transcript, and not with their order
    normalise: Normaliser = fold
    capitalised: Counter[str] = field(default_factory=Counter)  # words as written, if not in lower

    @classmethod
    def of(cls, utterances: Iterable[Utterance], normalise: Normaliser = fold) -> "TranscriptStats":
        stats = cls(normalise=normalise)
        every = 1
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
            "another heading, give columns.text=HEADING.",
        )
        stats.sentences = [words for _, words in sorted(sample)]
        return stats

    def letters(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for word, count in self.words.items():
            for letter in word:
                counts[letter] += count
        return counts

    def doubts(self) -> list[str]:
        """Sentences on what lower-casing may have lost."""
        if self.normalise.keeps_case:
            return []
        found = []
        inner = Counter({w: n for w, n in self.capitalised.items() if _has_inner_capital(w)})
        if inner.total() > _INNER_CAPITALS_SHARE * self.words.total():
            found.append(
                f"Many words have a capital after a small letter: {commonest(inner, 3)}. If case "
                "tells letters apart, as in Buckwalter's Arabic or SAMPA, set normalise=none."
            )
        written = set("".join(self.capitalised)) | set("".join(self.words))
        if (
            "turkish" not in self.normalise.steps
            and "I" in written
            and written & {"\u0130", "\u0131"}
        ):
            found.append(
                "The capital I is lowered to i, but the text also has Turkish letters. If it is "
                "Turkish or Azerbaijani, set normalise=turkish."
            )
        return found


def _has_inner_capital(word: str) -> bool:
    return any(a.islower() and b.isupper() for a, b in itertools.pairwise(word))


def commonest(counts: Counter[str], shown: int = 8) -> str:
    listed = ", ".join(f"{item!r} ({count})" for item, count in counts.most_common(shown))
    return listed + (", ..." if len(counts) > shown else "")
