"""Word and character error rates, counted as jiwer counts them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from rapidfuzz.distance import Levenshtein

from w2v.text.normalise import Normaliser
from w2v.utils.log import counted


@dataclass
class Errors:
    substitutions: int = 0
    insertions: int = 0
    deletions: int = 0
    length: int = 0  # of the references

    def add(self, reference: Sequence[Hashable], hypothesis: Sequence[Hashable]) -> None:
        if not (isinstance(reference, str) and isinstance(hypothesis, str)):
            # Words get numbers, because the library would take two with one hash for the same.
            numbers: dict[Hashable, int] = {}
            reference = [numbers.setdefault(item, len(numbers)) for item in reference]
            hypothesis = [numbers.setdefault(item, len(numbers)) for item in hypothesis]
        edits = [edit[0] for edit in Levenshtein.editops(reference, hypothesis).as_list()]
        self.substitutions += edits.count("replace")
        self.insertions += edits.count("insert")
        self.deletions += edits.count("delete")
        self.length += len(reference)

    @property
    def count(self) -> int:
        return self.substitutions + self.insertions + self.deletions

    @property
    def percent(self) -> float:
        return 100 * self.count / max(1, self.length)

    def __str__(self) -> str:
        kinds = "substitution", "insertion", "deletion"
        edits = ", ".join(counted(getattr(self, f"{kind}s"), kind) for kind in kinds)
        return f"{self.percent:.2f} ({edits} in {self.length})"


@dataclass
class Scorer:
    """The WER and the CER of many utterances. The spaces between words count as characters."""

    normalise: Normaliser
    words: Errors = field(default_factory=Errors)
    characters: Errors = field(default_factory=Errors)

    def add(self, reference: str | None, hypothesis: str) -> tuple[str, str]:
        """Returns both texts as they were compared."""
        reference = self.normalise(reference or "")
        hypothesis = self.normalise(hypothesis)
        self.words.add(reference.split(), hypothesis.split())
        self.characters.add(reference, hypothesis)
        return reference, hypothesis
