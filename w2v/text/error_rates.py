"""Word and character error rates, counted as jiwer counts them."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Levenshtein


@dataclass
class Errors:
    substitutions: int = 0
    insertions: int = 0
    deletions: int = 0
    length: int = 0  # of the references

    def add(self, reference: Sequence[Hashable], hypothesis: Sequence[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}  # or the library would compare hashes
        pair = ([numbers.setdefault(x, len(numbers)) for x in s] for s in (reference, hypothesis))
        edits = Counter(edit.tag for edit in Levenshtein.editops(*pair))
        self.substitutions += edits["replace"]
        self.insertions += edits["insert"]
        self.deletions += edits["delete"]
        self.length += len(reference)

    @property
    def count(self) -> int:
        return self.substitutions + self.insertions + self.deletions

    @property
    def percent(self) -> float:
        return 100 * self.count / max(1, self.length)

    def __str__(self) -> str:
        edits = f"{self.substitutions} substitutions, {self.insertions} insertions"
        return f"{self.percent:.2f} ({edits}, {self.deletions} deletions in {self.length})"
