"""`w2v extract`: write a layer's features for a corpus."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from w2v.checkpoints import open_checkpoint
from w2v.data.stores.feature_store import TABLES, FeatureStore, Layer
from w2v.data.stores.features import DESCRIPTION, EXTENSIONS
from w2v.errors import import_extra, require
from w2v.inference.extract import ALL, Extractor, describe_layer, load_featurizer
from w2v.inference.featurizer import Featurizer, InferenceConfig
from w2v.inference.passes import PassConfig, Work, check_before_work, run_pass, scan_corpus
from w2v.models.log_mel import BINS
from w2v.ops.backend import tuned_for
from w2v.utils.log import counted
from w2v.utils.outputs import Output
from w2v.utils.settings import (
    CHECKPOINT_HELP,
    SAMPLE_RATE,
    as_paths,
    check_choice,
    deciding_values,
    require_given,
    setting,
)

logger = logging.getLogger(__name__)


@dataclass
class Config(InferenceConfig, PassConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True, role="checkpoint")
    out: str | None = setting(None, "the folder for the features", common=True, role="output")
    format: str = setting("npy", "npy, h5 or kaldi", common=True)
    layer: Any = setting(
        None, "c, z, block.N, [several] or all; null: c, or an LF-MMI model's logits", common=True
    )
    pool: str | None = setting(None, "mean: one vector an utterance", common=True)
    log_mel: bool = setting(False, "append 80 frame-aligned log-mel bins")
    precision: str = setting(
        "fp32", "fp32, bf16, fp16, or int8 on a CPU; fp16 also stores float16, except for Kaldi"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_given(self, "w2v extract checkpoint=RUN data=AUDIO out=FOLDER")
        check_choice("", self, "format", EXTENSIONS)
        if self.pool:
            check_choice("", self, "pool", ("mean",))
        require(self.layer != [], "layer=[] names no layer. Give one, several or all.")
        for key in ("log_mel", "pool"):
            require(
                not (getattr(self, key) and "codes" in (as_paths(self.layer) or [])),
                f"{key}= does not suit layer=codes, which are integers. Use layer=q.",
            )

    @property
    def has_several(self) -> bool:
        """Then each layer has a folder of its own."""
        return self.layer == ALL or isinstance(self.layer, list)


def run(config: Config) -> Path:
    if config.format == "h5":
        import_extra("h5py", "h5")
    out = Path(str(config.out)).expanduser()
    folders = list(out.glob("*/")) if config.has_several else [out]
    tables = [folder / name for folder in folders for name in (DESCRIPTION, *TABLES)]
    output = Output(out, "a folder of features", files=tables)
    checkpoint = open_checkpoint(str(config.checkpoint))
    check_before_work(output, config, checkpoint)
    require(
        not (config.has_several and (out / DESCRIPTION).exists()),
        f"{out} holds one layer's features. For several, choose another out=.",
    )
    featurizer = load_featurizer(checkpoint, config.layer, config)
    rows = scan_corpus(config, output)

    layers = {name: _layer(config, featurizer, name, out) for name in featurizer.layers}
    store = FeatureStore(
        rows, out, layers, config.sources(), featurizer.fewest_samples, config.overwrite
    )
    extractor = Extractor(featurizer, config, config.log_mel, pools=bool(config.pool))
    work = Work(
        lambda todo: extractor.corpus(rows.index, todo, store.wanted_layers()),
        doing="extracting",
        summary=lambda count: f"Wrote {count} to {out}",
        report=lambda: _report(config, featurizer, store),
    )
    with tuned_for(featurizer.device):
        run_pass(work, store, config.share(), config.max_rejected_share)
    return out


def _layer(config: Config, featurizer: Featurizer, name: str, out: Path) -> Layer:
    description = {
        "files": config.format,
        **describe_layer(str(config.checkpoint), featurizer, name),
        "log_mel_bins": BINS if config.log_mel else 0,
        "precision": config.precision,
        "pool": config.pool,
        "settings": deciding_values(replace(config, layer=name)),
    }
    folder = out / name if config.has_several else out
    return Layer(folder, description, functools.partial(featurizer.one, name=name))


def _report(config: Config, featurizer: Featurizer, store: FeatureStore) -> None:
    if config.has_several:
        logger.info(f"{store.out} has a folder for each of: {', '.join(featurizer.layers)}.")
    if not config.pool:
        centre = featurizer.geometry.centre(0) / SAMPLE_RATE
        shift = featurizer.geometry.stride / SAMPLE_RATE
        logger.info(f"Frame t is centred {centre:g} + {shift:g} * t seconds into its utterance.")
    if store.padded_rows:
        clips = counted(len(store.padded_rows), "short clip")
        logger.info(f"Padded {clips} to one frame; see utterances.tsv.")
