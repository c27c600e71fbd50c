"""`w2v units`: label each frame by k-means, for HuBERT."""

import itertools
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from w2v.checkpoints import open_checkpoint
from w2v.data.index import CorpusIndex
from w2v.data.sources.patterns import corpus_name
from w2v.data.stores.base import Entry
from w2v.data.stores.units import (
    CODEBOOK,
    DESCRIPTION,
    MOST_CLUSTERS,
    Labelled,
    Units,
    UnitsStore,
    describe_units,
    is_units_folder,
)
from w2v.data.utterance import Reject, Utterance
from w2v.errors import require
from w2v.inference.alignments import Alignments
from w2v.inference.kmeans import STANDARDISATIONS, Codebook
from w2v.inference.passes import PassConfig, Work, check_before_work, run_pass, scan_corpus
from w2v.inference.units import (
    MFCC,
    FitConfig,
    FrameSource,
    KmLabels,
    fit_codebook,
    km_files,
    report_quality,
    write_km,
)
from w2v.ops.backend import tuned_for
from w2v.utils.log import counted
from w2v.utils.outputs import Output, check_replaceable
from w2v.utils.settings import (
    CHECKPOINT_HELP,
    as_paths,
    as_typed,
    changes,
    check_choice,
    check_limit,
    check_range,
    deciding_values,
    free_setting,
    require_given,
    setting,
)

logger = logging.getLogger(__name__)


@dataclass
class Config(FitConfig, PassConfig):
    out: str | None = setting(None, "the folder for the units", common=True, role="output")
    checkpoint: str | None = setting(
        None, f"{CHECKPOINT_HELP}; null: MFCCs", common=True, role="checkpoint"
    )
    layer: str | None = setting(None, "the checkpoint's layer, such as block.5", common=True)
    clusters: int | None = setting(None, "null: 100 of MFCCs, or 500 of a layer", common=True)
    alignments: Any = setting(
        None, "CTM files of phones, for purity and PNMI", common=True, role="input"
    )
    features: str | None = setting(
        None, "a folder from w2v extract, in the checkpoint's place", role="input"
    )
    codebook: str | None = setting(
        None, "apply this folder's codebook, or centres in a .npy file", role="input"
    )
    standardise: str | None = setting(
        None, "each channel over the utterance or corpus, or none as in fairseq; null: utterance"
    )
    km: Any = setting(
        None, "fairseq's .km files for the manifests in data, to convert", role="input"
    )
    km_rate: float | None = setting(None, "their labels a second; null: 25, 50 or 100, as fits")
    write_km: bool = free_setting(False, "also write NAME.km for each corpus in data, for fairseq")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_given(self, "w2v units data=AUDIO out=FOLDER")
        if self.standardise:
            check_choice("", self, "standardise", STANDARDISATIONS)
        check_range("", self, "km_rate", above=0, below=1e6)
        check_range("", self, "clusters", at_least=2)
        check_limit("", self, "clusters", MOST_CLUSTERS)
        require(
            not self.write_km or len(set(self.km_paths())) == len(self.km_paths()),
            "Two corpora in data= have one name, and so would their .km files. Rename one.",
        )
        for given, others in {
            "km": ("checkpoint", "layer", "features", "codebook", "standardise"),
            "features": ("checkpoint", "layer"),
            "codebook": ("clusters", "standardise"),
        }.items():
            for other in others:
                both = getattr(self, given) and getattr(self, other)
                require(not both, f"With {given}=, {other}= has no effect. Leave one out.")
        require(
            self.codebook or bool(self.checkpoint) == bool(self.layer),
            "Give checkpoint= and layer= together. A block a little past the middle usually says "
            "most about phones.",
        )

    @property
    def folder(self) -> Path:
        return Path(str(self.out)).expanduser()

    def km_paths(self) -> list[Path]:
        """Named as fairseq wants them: train.km for train.tsv."""
        return [self.folder / f"{corpus_name(source)}.km" for source in self.sources()]


def run(config: Config) -> Path:
    out = config.folder
    exports = [file for path in config.km_paths() for file in km_files(path) if config.write_km]
    files = [out / DESCRIPTION, out / CODEBOOK, *out.glob("rejected*.tsv"), *exports]
    output = Output(out, "a folder of units", files=files)
    given = Path(config.codebook).expanduser() if config.codebook else None
    origin = describe_units(given) if given and given.is_dir() else {}
    name = config.checkpoint or origin.get("checkpoint")
    checkpoint = open_checkpoint(name) if name and not config.features else None
    check_before_work(output, config, checkpoint)
    if not (is_units_folder(out) and describe_units(out)["owns_km_files"]):
        check_replaceable(exports, config.overwrite)
    alignments = Alignments(paths) if (paths := as_paths(config.alignments)) else None
    source = FrameSource(config, config.features, checkpoint, config.layer or origin.get("layer"))
    rows = scan_corpus(config, output)

    with tuned_for(source.device):
        labeller: _FromKm | _FromCodebook
        if config.km:
            labeller = _FromKm(config, source, rows.index)
        else:
            labeller = _FromCodebook(config, source, rows.index, given, origin)
        store = UnitsStore(
            rows, out, labeller.description, labeller.begin, config.share(), config.overwrite
        )
        work = Work(
            labeller.label,
            doing="labelling",
            summary=lambda count: f"Labelled {count} in {out}",
            report=lambda: _report(config, store, alignments),
        )
        run_pass(work, store, config.share(), config.max_rejected_share)
    return out


class _FromKm:
    def __init__(self, config: Config, source: FrameSource, index: CorpusIndex) -> None:
        self._source = source
        self._index = index
        self._km = km = KmLabels(as_paths(config.km) or [], index, config.km_rate)
        clusters = config.clusters or km.clusters
        require(
            clusters >= km.clusters,
            f"km= has the label {km.clusters - 1}, so clusters={clusters} is too few. Raise it.",
        )
        self.description = {
            "clusters": clusters,
            "identity": int(km.digest, 16),
            "layer": "from .km files",
            "frame_shift_seconds": 1 / km.rate,
            "first_frame_centre_seconds": 0.0125,  # of a 25 ms window, as fairseq's all have
            "settings": deciding_values(replace(config, clusters=clusters, km_rate=km.rate)),
        }

    def begin(self, scratch: Path) -> Entry:
        return {}

    def label(self, rows: np.ndarray) -> Generator[tuple[int, Labelled | Reject], None, None]:
        return self._source.label(
            self._index, rows, lambda row, _: self._km.of(row), audio_only=True
        )


class _FromCodebook:
    """A folder keeps its first codebook, because models are trained on its labels."""

    def __init__(
        self,
        config: Config,
        source: FrameSource,
        index: CorpusIndex,
        given: Path | None,
        origin: Entry,
    ) -> None:
        self._config = config
        self._source = source
        self._index = index
        self._given = given and _given_codebook(given, origin, source, index)
        self.description = about = dict(source.description)
        if self._given:
            about |= {"clusters": len(self._given.centres), "identity": self._given.identity}
        else:
            about["clusters"] = config.clusters or (100 if about["layer"] == MFCC else 500)
            about["standardise"] = config.standardise or "utterance"
            if is_units_folder(config.folder):
                logger.info(
                    f"{config.folder} keeps its codebook. To fit a new one, as with another seed "
                    "or more audio, choose a new out=."
                )
        # The description already has what these settings came to, however they were given.
        unresolved = replace(config, checkpoint=None, layer=None, clusters=None, standardise=None)
        about["settings"] = deciding_values(unresolved)

    def begin(self, scratch: Path) -> Entry:
        about = self.description
        codebook = self._given or fit_codebook(
            self._config, self._source, self._index, about["clusters"], about["standardise"]
        )
        codebook.write(self._config.folder / CODEBOOK, scratch)
        return {"identity": codebook.identity}

    def label(self, rows: np.ndarray) -> Generator[tuple[int, Labelled | Reject], None, None]:
        codebook = Codebook.read(self._config.folder / CODEBOOK)
        device = self._source.device
        return self._source.label(self._index, rows, lambda _, x: codebook.label(x, device))


def _given_codebook(
    given: Path, origin: Entry, source: FrameSource, index: CorpusIndex
) -> Codebook:
    if origin:
        require((given / CODEBOOK).exists(), f"{given} has labels, but no codebook.")
        fitted_on = {key: source.description[key] for key in ("weights", "layer")}
        differences = changes(origin, fitted_on)
        require(
            not differences,
            f"The codebook in {given} was fitted on other features: {'; '.join(differences)}. "
            "Give its own checkpoint= and layer=, or leave them out.",
        )
    codebook = Codebook.read(given / CODEBOOK) if origin else Codebook.from_array(given)
    expected = codebook.centres.shape[1]
    width = source.width(index)
    require(
        width in (None, expected),
        f"The centres in {given} have {expected} values, and these features have {width}. Give "
        "the checkpoint= and layer= that they were fitted on.",
    )
    return codebook


def _report(config: Config, store: UnitsStore, alignments: Alignments | None) -> None:
    """Measure the labels that the folder has for this corpus so far, and write any .km files."""
    units = Units(store.out)

    def labelled() -> Iterator[tuple[Utterance, np.ndarray]]:
        for row in store.rows:
            yield row.utterance, units.labels_of(row)

    report_quality(units, labelled(), alignments)
    lacking = sum(not len(labels) for _, labels in labelled()) if config.write_km else 0
    if lacking and config.share().shards > 1:
        logger.info("For the .km files, run this without shard= once all shards have ended.")
    elif config.write_km:
        rate = 1 / units.description["frame_shift_seconds"]
        remaining = labelled()
        sizes = np.bincount(store.rows.index.corpus).tolist()
        for path, lines in zip(config.km_paths(), sizes, strict=True):
            write_km(path, itertools.islice(remaining, lines), units.clusters, store.scratch)
            logger.info(f"Wrote {counted(lines, 'line')} to {path}, at {rate:g} labels a second.")
        if lacking:
            logger.info(f"{lacking} of them are empty: take those rows out for fairseq.")
    data = as_typed(config.sources())
    logger.info(f"Next: w2v train model=hubert_small units={units.folder} data={data}")
