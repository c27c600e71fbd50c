"""The work of `w2v units`: fitting a codebook, labelling frames, and saying how good that is."""

import contextlib
import hashlib
import logging
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from w2v.checkpoints import CheckpointSource
from w2v.data.batch import Example, LocalBatch
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.selection import commonest_reason
from w2v.data.stores.features import ExtractedFeatures
from w2v.data.stores.units import MOST_CLUSTERS, Labelled, Units, levels_of
from w2v.data.utterance import Reject, Utterance
from w2v.errors import W2VError, require
from w2v.inference.alignments import Alignments
from w2v.inference.extract import ALL, describe_layer, load_featurizer
from w2v.inference.featurizer import Featurizer, InferenceConfig
from w2v.inference.kmeans import Codebook, standardised
from w2v.models.fbank import Mfcc
from w2v.utils.lines import Line, read_lines
from w2v.utils.log import bar, counted, duration, exact_bytes
from w2v.utils.outputs import output_path
from w2v.utils.settings import SAMPLE_RATE, check_limit, check_range, setting

logger = logging.getLogger(__name__)

MFCC = "MFCC"
_DESCRIBED = ("checkpoint", "weights", "layer", "frame_shift_seconds", "first_frame_centre_seconds")
_FEWEST_FITTED = 20  # recordings, however long they are
_FRAMES_A_CLUSTER = 10  # with fewer, the centres would be noise
_USUAL_RATES = (100.0, 50.0, 25.0)  # labels a second: of MFCCs, a Transformer, and a Conformer
_SLACK_SECONDS = 0.1  # fairseq lets labels and audio differ in length by this much

Frames = tuple[np.ndarray, np.ndarray]  # an utterance's audio, and its [frames, width] features


@dataclass
class FitConfig(InferenceConfig):
    fit_hours: float = setting(1.0, "audio that k-means is fitted on")
    fit_share: float | None = setting(None, "a share of the utterances, in place of fit_hours")
    fit_frames: int = setting(150_000, "the most sampled frames that are kept in memory")
    fit_starts: int = setting(1, "k-means++ starts, of which the best is fitted")
    fit_passes: int = setting(0, "further passes of k-means, over every frame of that audio")
    seed: int = setting(1, "decides the sample, and the first centres")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("", self, "fit_hours", above=0, below=1e6)
        check_range("", self, "fit_share", above=0)
        check_limit("", self, "fit_share", 1)
        check_range("", self, "fit_frames", at_least=2)
        check_range("", self, "fit_starts", at_least=1, below=1001)
        check_range("", self, "fit_passes", at_least=0, below=1001)
        check_range("", self, "seed", at_least=0, below=2**63)


class FrameSource:
    """The frames that are clustered: stored features, a checkpoint's layer, or else MFCCs."""

    def __init__(
        self,
        config: InferenceConfig,
        features: str | None,
        checkpoint: CheckpointSource | None,
        layer: str | None,
    ) -> None:
        self._workers = config.workers
        self._stored = ExtractedFeatures(features) if features else None
        if checkpoint and not self._stored:
            require(layer != ALL, "Units are of one layer. `w2v probe layer=all` compares them.")
            self._featurizer = load_featurizer(checkpoint, layer, config)
            about = describe_layer(checkpoint.name, self._featurizer, self._featurizer.layer)
        else:
            self._featurizer = Featurizer(Mfcc(), "c", batch_seconds=config.batch_seconds)
            about = describe_layer("", self._featurizer, "c") | {"weights": None, "layer": MFCC}
        about = self._stored.description if self._stored else about
        require(about["layer"] != "codes", "layer=codes is discrete already. Use layer=q.")
        self.description: dict[str, Any] = {key: about[key] for key in _DESCRIBED}
        self.device = self._featurizer.device

    def read(
        self, index: CorpusIndex, rows: np.ndarray, audio_only: bool = False
    ) -> Generator[tuple[int, Frames | Reject], None, None]:
        def compute(local: LocalBatch) -> Iterator[tuple[Example, Frames | Reject]]:
            if audio_only:
                yield from ((example, (example.audio, np.empty(0))) for example in local.examples)
            elif stored := self._stored:
                yield from (_checked(e, _look_up(stored, e)) for e in local.examples)
            else:
                yield from (_checked(*pair) for pair in self._featurizer(local))

        return self._featurizer.map(compute, index, rows, self._workers)

    def label(
        self,
        index: CorpusIndex,
        rows: np.ndarray,
        labels_of: Callable[[int, np.ndarray], np.ndarray],
        audio_only: bool = False,
    ) -> Generator[tuple[int, Labelled | Reject], None, None]:
        """`labels_of` takes a row's number and its features."""
        for row, result in self.read(index, rows, audio_only):
            if isinstance(result, Reject):
                yield row, result
            else:
                audio, features = result
                yield row, Labelled(labels_of(row, features), levels_of(audio))

    def width(self, index: CorpusIndex) -> int | None:
        """The number of channels in the first usable utterance's features, if it has any."""
        first = np.flatnonzero(index.samples != UNUSABLE)[:1]
        results = [result for _, result in self.read(index, first)]
        return next((r[1].shape[1] for r in results if not isinstance(r, Reject)), None)


def _look_up(stored: ExtractedFeatures, example: Example) -> np.ndarray | None:
    features = stored.read(example.utterance, example.audio)
    appended = stored.description["log_mel_bins"]
    return None if features is None else features[:, : features.shape[1] - appended]


def _checked(example: Example, features: np.ndarray | None) -> tuple[Example, Frames | Reject]:
    if features is None:
        return example, Reject("no features: features= has none of this audio")
    if not np.isfinite(features).all():
        return example, Reject("features not finite: try precision=fp32")
    return example, (example.audio, features)


def fit_codebook(
    config: FitConfig, source: FrameSource, index: CorpusIndex, clusters: int, standardise: str
) -> Codebook:
    rng = np.random.default_rng(config.seed)
    rows = rng.permutation(np.flatnonzero(index.samples != UNUSABLE))
    hours = index.samples[rows].cumsum() / SAMPLE_RATE / 3600
    enough = int(hours.searchsorted(config.fit_hours))
    if config.fit_share:
        enough = math.ceil(config.fit_share * len(rows))
    rows = np.sort(rows[: max(_FEWEST_FITTED, enough)]) if len(rows) else np.arange(len(index))
    seconds = 3600 * index.hours(rows)
    share = min(1, config.fit_frames * source.description["frame_shift_seconds"] / max(1, seconds))
    failures = []

    def features(doing: str) -> Iterator[np.ndarray]:
        with bar(doing, "file", len(rows)) as progress:
            for row, result in source.read(index, rows):
                progress.update()
                if isinstance(result, Reject):
                    failures.append((index[row].where, result.reason))
                else:
                    yield result[1]

    sampled = []
    for values in features("sampling"):
        x = torch.tensor(values, dtype=torch.float32)
        x = standardised(x) if standardise == "utterance" else x
        sampled.append(x[torch.from_numpy(rng.random(len(x)) < share)])
    if not sampled:
        raise W2VError(f"No audio could be sampled. {commonest_reason(failures)}")
    frames = torch.cat(sampled).to(source.device)
    sampled.clear()
    require(
        len(frames) >= _FRAMES_A_CLUSTER * clusters,
        f"{len(frames)} frames are too few for {clusters} clusters, which need "
        f"{_FRAMES_A_CLUSTER} each. Lower clusters=, or raise the audio or fit_frames=.",
    )
    logger.info(
        f"Fitting {clusters} clusters to {len(frames):,} frames of {source.description['layer']}, "
        f"from {duration(seconds)} (standardise={standardise})."
    )
    codebook = Codebook.fit(frames, clusters, standardise, config.seed, config.fit_starts)
    for number in range(1, config.fit_passes + 1):
        logger.info(f"Pass {number} of {config.fit_passes} over every frame of that audio.")
        codebook = codebook.refined(features("k-means"), source.device)
    return codebook


def report_quality(
    units: Units, labelled: Iterable[tuple[Utterance, np.ndarray]], alignments: Alignments | None
) -> None:
    shift = units.description["frame_shift_seconds"]
    centre = units.description["first_frame_centre_seconds"]
    uses = np.zeros(units.clusters, np.int64)
    by_phone: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(units.clusters, np.int64))
    for utterance, labels in labelled:
        np.add.at(uses, labels, 1)
        if alignments and alignments.of(utterance):
            phones = alignments.labels_at(utterance, centre + shift * np.arange(len(labels)))
            for phone, label in zip(phones, labels, strict=True):
                if phone is not None:
                    by_phone[phone][label] += 1
    logger.info(
        f"perplexity {math.exp(_entropy(uses)):.1f}, with {(uses > 0).sum()} of {units.clusters} "
        "units in use"
    )
    if by_phone:
        counts = np.array(list(by_phone.values()))
        measures = ", ".join(f"{name} {x:.3f}" for name, x in phone_measures(counts).items())
        logger.info(f"{measures}, over {counts.sum():,} frames and {len(counts)} phones")
    elif alignments:
        logger.warning("alignments= has no labelled utterance. Check the ids in its first field.")


def phone_measures(counts: np.ndarray) -> dict[str, float]:
    """The HuBERT paper's measures, from the frames of each [phone, cluster].

    PNMI is the share of the uncertainty about a frame's phone that its unit removes.
    """
    of_phones = _entropy(counts.sum(1))
    shared = of_phones + _entropy(counts.sum(0)) - _entropy(counts)
    return {
        "phone purity": float(counts.max(0).sum() / counts.sum()),
        "cluster purity": float(counts.max(1).sum() / counts.sum()),
        "PNMI": shared / of_phones if of_phones else 0.0,
    }


def _entropy(counts: np.ndarray) -> float:
    """In nats."""
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


class KmLabels:
    """The labels of fairseq's .km files, checked against the corpus.

    They are kept in a temporary file, because those of a large corpus would not fit in memory.
    """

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
