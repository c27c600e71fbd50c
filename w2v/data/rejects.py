"""rejected.tsv, and the rule that stops a run whose reads keep failing."""

from collections import deque
from collections.abc import Iterable
from pathlib import Path

from w2v.data.selection import commonest_reason
from w2v.errors import W2VError
from w2v.utils.files import append_text, as_tsv, read_tsv, write_text

FILE_NAME = "rejected.tsv"
_MEMORY_READS = 200  # the share of failed audio is averaged over about this many reads


class RejectLog:
    """A run's rejected.tsv, which has each utterance once, with its first reason."""

    def __init__(self, run: Path, rejected: Iterable[tuple[str, str]], resumed: bool) -> None:
        self.path = run / FILE_NAME
        self._seen = set[str]()
        earlier = read_rejects(run) if resumed else []
        write_text(self.path, rejects_table(self._unseen(earlier) + self._unseen(rejected)))

    def __len__(self) -> int:
        return len(self._seen)

    def add(self, rejected: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """Log the rejects, and return those that are new."""
        if new := self._unseen(rejected):
            append_text(self.path, as_tsv(new))
        return new

    def _unseen(self, rejected: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        new = []
        for where, reason in rejected:
            if where not in self._seen:
                self._seen.add(where)
                new.append((where, reason))
        return new


def rejects_table(rejected: Iterable[tuple[str, str]]) -> str:
    return as_tsv([("path", "reason"), *rejected])


def read_rejects(run: Path) -> list[tuple[str, str]]:
    rows = read_tsv(run / FILE_NAME)[1:]
    return [(row[0], row[1]) for row in rows if len(row) == 2]


class FailedReads:
    """A moving average of the share of planned audio that could not be read."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.share = 0.0
        self._recent: deque[tuple[str, str]] = deque(maxlen=_MEMORY_READS)

    def record(self, reads: int, failed_share: float, rejects: list[tuple[str, str]]) -> None:
        self._recent.extend(rejects)
        self.share += (failed_share - self.share) * min(0.5, reads / _MEMORY_READS)
        if self.share > self.limit and rejects:
            raise self.error(f"Over {self.limit:.0%} of the audio read lately")

    def error(self, how_much: str) -> W2VError:
        return W2VError(
            f"{how_much} is rejected. {commonest_reason(self._recent)} Mend the files and "
            "run the same command to resume, or raise loader.max_rejected_share."
        )
