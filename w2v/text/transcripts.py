"""What a corpus's transcripts hold."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from w2v.data.index import stable_hash
from w2v.data.utterance import Utterance
from w2v.errors import require
from w2v.text.normalise import words_of
from w2v.utils.heartbeat import heartbeat

_SENTENCES_KEPT = 20_000


@dataclass
class TranscriptStats:
    words: Counter[str] = field(default_factory=Counter)
    sentences: list[list[str]] = field(default_factory=list)  # all, or an even sample
    upper_case: bool = True
    digest: int = 0  # changes with any transcript, and not with their order

    @classmethod
    def of(cls, utterances: Iterable[Utterance]) -> "TranscriptStats":
        stats, every = cls(), 1
        sample: list[tuple[int, list[str]]] = []
        for utterance in utterances:
            if not (words := words_of(utterance.text)):
                continue
            heartbeat()
            stats.words.update(words)
            stats.upper_case &= utterance.text == str(utterance.text).upper()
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
            "`text` columns, a Kaldi data folder or a LibriSpeech folder.",
        )
        stats.sentences = [words for _, words in sorted(sample)]
        return stats

    def letters(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for word, count in self.words.items():
            for letter in word:
                counts[letter] += count
        return counts


def commonest(counts: Counter[str], shown: int = 8) -> str:
    listed = ", ".join(f"{item!r} ({count})" for item, count in counts.most_common(shown))
    return listed + (", ..." if len(counts) > shown else "")
