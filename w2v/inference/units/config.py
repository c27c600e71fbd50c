"""The settings of `w2v units`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v.data.sources.patterns import corpus_name
from w2v.data.stores.units import MOST_CLUSTERS, units_files
from w2v.errors import require
from w2v.inference.extract import CorpusPassConfig
from w2v.inference.units.km_files import DICTIONARY
from w2v.inference.units.kmeans import STANDARDISATIONS
from w2v.utils.outputs import Output
from w2v.utils.settings import (
    CHECKPOINT_HELP,
    as_paths,
    check_choice,
    check_limit,
    check_range,
    setting,
)


@dataclass
class UnitsConfig(CorpusPassConfig):
    data: Any = setting(
        None, "a folder, an audio file, a list, shards, or [several]", common=True, role="corpus"
    )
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
    fit_hours: float = setting(1.0, "audio that k-means is fitted on")
    fit_share: float | None = setting(None, "this share of the utterances, in place of that")
    fit_frames: int = setting(150_000, "the most frames of it that are kept in memory")
    fit_starts: int = setting(1, "k-means++ starts, of which the best is fitted")
    fit_passes: int = setting(0, "further passes of k-means, over every frame of that audio")
    seed: int = setting(1, "decides that sample, and the first centres")
    km: Any = setting(
        None, "fairseq's .km files for the manifests in data, to convert", role="input"
    )
    km_rate: float | None = setting(None, "their labels a second; null: 25, 50 or 100, as fits")
    write_km: bool = setting(False, "also write NAME.km for each corpus in data, for fairseq")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.data and self.out, "Say what to do: w2v units data=AUDIO out=FOLDER.")
        self.km = as_paths(self.km)
        self.alignments = as_paths(self.alignments)
        if self.standardise:
            check_choice("", self, "standardise", STANDARDISATIONS)
        check_range("", self, "fit_hours km_rate", above=0, below=1e6)
        check_range("", self, "fit_share", above=0)
        check_limit("", self, "fit_share", 1)
        check_range("", self, "fit_starts", at_least=1, below=1001)
        check_range("", self, "fit_passes", at_least=0, below=1001)
        check_range("", self, "seed", at_least=0, below=2**63)
        check_range("", self, "clusters fit_frames", at_least=2)
        check_limit("", self, "clusters", MOST_CLUSTERS)
        require(
            not self.write_km or len(set(self.km_names())) == len(self.km_names()),
            "Two corpora in data= have one name, and so would their .km files. Rename one.",
        )
        for one, others in {
            "km": ("checkpoint", "layer", "features", "codebook", "standardise"),
            "features": ("checkpoint", "layer"),
            "codebook": ("clusters", "standardise"),
        }.items():
            for other in others:
                both = getattr(self, one) and getattr(self, other)
                require(not both, f"With {one}=, {other}= has no effect. Leave one out.")
        require(
            self.codebook or bool(self.checkpoint) == bool(self.layer),
            "Give checkpoint= and layer= together. A block a little past the middle usually says "
            "most about phones.",
        )

    def km_names(self) -> list[str]:
        """As fairseq wants them: train.km for train.tsv."""
        return [f"{corpus_name(source)}.km" for source in as_paths(self.data) or []]

    def output(self) -> Output:
        out = Path(str(self.out)).expanduser()
        names = [f"{name}{ending}" for name in self.km_names() for ending in ("", ".ids")]
        written = [*names, DICTIONARY] if self.write_km else []
        files = [*units_files(out), *out.glob("rejected*.tsv"), *(out / name for name in written)]
        return Output(out, "a folder of units", files=files)
