"""fairseq's label files: a line of integers for each row of a manifest."""

import contextlib
import hashlib
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.stores.units import MOST_CLUSTERS
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.utils.lines import Line, read_lines
from w2v.utils.log import counted, exact_bytes
from w2v.utils.outputs import output_path
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

_USUAL_RATES = (100.0, 50.0, 25.0)  # of MFCCs, a Transformer's layer, and a Conformer's
_SLACK_SECONDS = 0.1  # fairseq's


class KmLabels:
    """Checked against the corpus as they are read. They wait in a temporary file, not in memory."""

    def __init__(self, files: list[str], index: CorpusIndex, rate: float | None) -> None:
        self._paths = [Path(file).expanduser() for file in files]
        lengths = []
        digest = hashlib.blake2b(digest_size=7)
        self.clusters = 2
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        for labels in self._read():
            self._file.write(labels.tobytes())
            lengths.append(len(labels))
            digest.update(labels.tobytes() + b"\n")
            self.clusters = max(self.clusters, int(labels.max(initial=0)) + 1)
        self.digest = digest.hexdigest()
        self._starts = np.cumsum([0, *lengths]) * 2  # bytes
        names = ", ".join(files)
        require(
            len(lengths) == len(index),
            f"{names}: {counted(len(lengths), 'line')}, but data= has "
            f"{counted(len(index), 'utterance')}. Give the manifest that they were made for.",
        )

        def misfits(rate: float) -> np.ndarray:
            gaps = np.abs(np.array(lengths) / rate - index.samples / SAMPLE_RATE)
            return np.flatnonzero((gaps > _SLACK_SECONDS) & (index.samples != UNUSABLE))

        self.rate = rate or min(_USUAL_RATES, key=lambda usual: len(misfits(usual)))
        for row in misfits(self.rate)[:1]:
            raise W2VError(
                f"{names}: line {row + 1} has {counted(lengths[row], 'label')}, which at "
                f"{self.rate:g} a second do not fit the {index.samples[row] / SAMPLE_RATE:.2f} s "
                f"of {index[row].where}. Give the manifest that they were made for, in its first "
                "order, or set km_rate=."
            )
        if not rate:
            logger.info(f"The lengths fit {self.rate:g} labels a second (km_rate=).")

    def of(self, row: int) -> np.ndarray:
        self._file.seek(self._starts[row])
        return np.frombuffer(self._file.read(self._starts[row + 1] - self._starts[row]), np.int16)

    def _read(self) -> Iterator[np.ndarray]:
        for path in self._paths:
            blank = 0  # blank lines are held back, because those at the end stand for no row
            for line in read_lines(path, keep_blank=True):
                if not line.text.strip():
                    blank += 1
                    continue
                yield from [np.empty(0, np.int16)] * blank
                blank = 0
                yield _labels(line)


def _labels(line: Line) -> np.ndarray:
    words = line.text.split()
    for word in set(words):
        if not (word.isascii() and word.isdigit() and len(word) < 9 and int(word) < MOST_CLUSTERS):
            raise line.error(f"{word[:20]!r} is not a label from 0 to {MOST_CLUSTERS - 1}")
    return np.array(words, np.int16)


def km_files(path: Path) -> list[Path]:
    """The labels, each line's utterance for a corpus that is no manifest, and the dictionary."""
    return [path, path.with_name(f"{path.name}.ids"), path.with_name("dict.km.txt")]


def write_km(
    path: Path, labelled: Iterable[tuple[Utterance, np.ndarray]], clusters: int, scratch: Path
) -> None:
    with contextlib.ExitStack() as stack:
        partials = [stack.enter_context(output_path(file, scratch)) for file in km_files(path)]
        lines, ids, dictionary = (stack.enter_context(file.open("wb")) for file in partials)
        for utterance, labels in labelled:
            lines.write(" ".join(map(str, labels.tolist())).encode() + b"\n")
            ids.write(exact_bytes(" ".join(utterance.id.splitlines())) + b"\n")
        dictionary.writelines(b"%d 1\n" % label for label in range(clusters))
