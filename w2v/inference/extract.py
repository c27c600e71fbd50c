"""Writing a layer's features for a whole corpus."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from w2v.checkpoints.loading import load_pretrained
from w2v.data.index import UNUSABLE, CorpusIndex, stable_hash
from w2v.data.rejects import FILE_NAME as REJECTS
from w2v.data.rejects import check_enough_done
from w2v.data.scan import scan
from w2v.data.selection import commonest_reason
from w2v.data.source import SourceConfig
from w2v.data.stores.folder import TABLES, FeatureStore
from w2v.data.stores.identity import audio_digest, audio_digests, reproduces, weights_digest
from w2v.data.stores.names import Names
from w2v.data.stores.readers import DESCRIPTION, Entry, is_feature_folder, predates, read_features
from w2v.data.stores.writers import WRITERS
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, import_extra, require
from w2v.inference.featurizer import Featurizer
from w2v.models.log_mel import BINS, LogMel
from w2v.ops.backend import tuned_for
from w2v.ops.cpu.int8 import use_int8
from w2v.tasks.asr.finetuning import task_of
from w2v.training.distributed.process_group import RankInfo
from w2v.utils.devices import DEVICES, DTYPES, capability_of, pick_device, pick_precision
from w2v.utils.log import bar, counted
from w2v.utils.outputs import Output
from w2v.utils.places import file_stamp
from w2v.utils.settings import (
    CHECKPOINT_HELP,
    MOST_WORKERS,
    SAMPLE_RATE,
    CommandConfig,
    check_choice,
    check_limit,
    check_range,
    setting,
)

logger = logging.getLogger(__name__)

PRECISIONS = (*DTYPES, "int8")


@dataclass
class CorpusPassConfig(CommandConfig, SourceConfig):
    """A job that takes each utterance of a corpus, or of its share, through a model."""

    precision: str = setting("fp32", "fp32, bf16, fp16, or int8 on a CPU")
    device: str = setting("auto", "auto, cpu or cuda")
    batch_seconds: float = setting(60.0, "audio in one forward pass; it halves if memory runs out")
    workers: int = setting(2, "processes that read audio")
    shard: int | None = setting(None, "this job's part of the corpus, from 0")
    shards: int | None = setting(None, "the number of parts, for array jobs")
    max_rejected_share: float = setting(0.9, "the command fails if more utterances are rejected")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("", self, "precision", PRECISIONS)
        check_choice("", self, "device", DEVICES)
        check_range("", self, "batch_seconds shards", above=0, below=1e6)
        check_range("", self, "workers max_rejected_share", at_least=0)
        check_limit("", self, "workers", MOST_WORKERS)
        require((self.shard is None) == (self.shards is None), "Give shard= and shards= together.")
        check_range("", self, "shard", at_least=0, below=self.shards or 1)


@dataclass
class ExtractConfig(CorpusPassConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True)
    data: Any = setting(None, "a folder, an audio file, a list, or [several]", common=True)
    out: str | None = setting(None, "the folder for the features", common=True)
    format: str = setting("npy", "npy, h5 or kaldi", common=True)
    layer: str | None = setting(
        None, "c, z, block.N and so on; null: c, or an LF-MMI model's logits", common=True
    )
    log_mel: bool = setting(False, "append 80 frame-aligned log-mel bins")
    precision: str = setting(
        "fp32", "fp32, bf16, fp16, or int8 on a CPU; fp16 also stores float16, except for Kaldi"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.checkpoint and self.data and self.out,
            "Say what to do: w2v extract checkpoint=RUN data=AUDIO out=FOLDER.",
        )
        check_choice("", self, "format", WRITERS)
        require(
            not (self.log_mel and self.layer == "codes"),
            "log_mel=true cannot be appended to layer=codes, which are integers. Use layer=q.",
        )

    def output(self) -> Output:
        out = Path(str(self.out)).expanduser()
        files: Iterable[Path] = [out / name for name in (DESCRIPTION, *TABLES)]
        if not is_feature_folder(out):
            arrays = (path for path in out.rglob("*") if path.suffix in (".npy", ".h5context"))
            files = itertools.chain(files, arrays)
        advice = f"format= chooses its files: {', '.join(WRITERS)}."
        return Output(out, "a folder of features", files=files, advice=advice)


def extract(config: ExtractConfig) -> Path:
    if config.format == "h5":
        import_extra("h5py", "h5")
    featurizer = load_featurizer(
        str(config.checkpoint), config.layer, config.device, config.precision, config.batch_seconds
    )
    index = scan(config.data, config)
    shard, shards = own_shard(config.shard, config.shards)
    store = FeatureStore(config.output().path, _description(config, featurizer), shard, shards)
    with tuned_for(featurizer.device), store.locked():
        _write_features(config, featurizer, index, store)
    return store.out


def load_featurizer(
    checkpoint: str, layer: str | None, device_name: str, precision: str, batch_seconds: float
) -> Featurizer:
    device = pick_device(device_name, RankInfo.current().local_rank)
    is_int8 = precision == "int8"
    require(
        not is_int8 or device.type == "cpu",
        "precision=int8 is for a CPU. On a GPU, use precision=bf16 or fp16.",
    )
    precision = pick_precision("fp32" if is_int8 else precision, capability_of(device))
    pretrained = load_pretrained(checkpoint)
    recogniser = pretrained.recogniser
    layer = layer or (task_of(recogniser).default_layer if recogniser else "c")
    model = (recogniser or pretrained.model).to(device)
    if is_int8 and not use_int8(model):
        logger.info("precision=int8 changes nothing: this model has no wide linear layer.")
    return Featurizer(model, layer, precision, batch_seconds)


def _write_features(
    config: ExtractConfig, featurizer: Featurizer, index: CorpusIndex, store: FeatureStore
) -> None:
    precision = featurizer.precision
    geometry = featurizer.geometry
    log_mel = LogMel(geometry) if config.log_mel else None
    out = store.out

    names = Names(index, spaces=config.format != "kaldi")
    if store.description["version"] == 1:
        _check_same_encoder(store, index, featurizer)
    share = own_shard(config.shard, config.shards)
    todo, finished = _remaining(index, names, store, featurizer, *share)
    # Taken before the audio is read, so that a file that changes meanwhile is looked at again.
    stamps = {path: file_stamp(path) for path in {index[row].path for row in todo}}
    pending: dict[str, Entry] = {}
    rejected: list[tuple[str, str]] = []

    def entry(utterance: Utterance, **outcome: Any) -> Entry:
        return {
            "name": names(utterance),
            "id": utterance.id,
            "source": utterance.source,
            **outcome,
        }

    def reject(utterance: Utterance, reason: str) -> None:
        rejected.append((utterance.where, reason))
        store.record(entry(utterance, reason=reason))
        progress.update()

    def on_written(name: str, place: str) -> None:
        store.record(pending.pop(name) | {"place": place})

    writer = WRITERS[config.format](out, store.scratch, SAMPLE_RATE / geometry.stride, on_written)
    usable = todo[index.samples[todo] != UNUSABLE]
    short = {names(index[row]) for row in usable[index.samples[usable] < geometry.receptive_field]}
    batches = featurizer.read(index, usable, config.workers)
    with bar("extracting", "file", len(todo) + finished, finished) as progress:
        try:
            for row in np.setdiff1d(todo, usable):
                reject(index[row], str(index[row].problem))
            for local in batches:
                for utterance, reason in local.rejects:
                    reject(utterance, reason)
                for example, features in featurizer(local):
                    if log_mel:
                        features = np.hstack(
                            [features, log_mel.of(torch.from_numpy(example.audio))]
                        )
                    if precision == "fp16" and config.layer != "codes":
                        features = features.astype(np.float16)
                    if not np.isfinite([features.min(), features.max()]).all():
                        reject(example.utterance, f"features not finite: in {precision}")
                        continue
                    name = names(example.utterance)
                    note = "padded to one frame" if name in short else ""
                    pending[name] = entry(
                        example.utterance,
                        frames=len(features),
                        note=note,
                        audio=audio_digest(example.audio),
                        stamp=stamps[example.utterance.path],
                    )
                    writer.write(name, features)
                    progress.update()
        finally:
            batches.close()
            writer.close()
    store.write_tables()

    if rejected and len(rejected) == len(todo) and not finished:
        raise W2VError(f"Every utterance was rejected. {commonest_reason(iter(rejected))}")
    logger.info(
        f"Wrote {counted(len(todo) - len(rejected), 'utterance')} to {out}; {finished} "
        f"{'was' if finished == 1 else 'were'} there already."
    )
    centre = geometry.centre(0) / SAMPLE_RATE
    shift = geometry.stride / SAMPLE_RATE
    logger.info(f"Frame t is centred {centre:g} + {shift:g} * t seconds into its utterance.")
    if short:
        logger.info(f"Padded {counted(len(short), 'short clip')} to one frame; see utterances.tsv.")
    if rejected:
        check_enough_done(rejected, len(todo) + finished, config.max_rejected_share)
        logger.warning(
            f"rejected {len(rejected)} of {counted(len(todo) + finished, 'utterance')}; see "
            f"{out / REJECTS}. {commonest_reason(iter(rejected))}"
        )


def _check_same_encoder(store: FeatureStore, index: CorpusIndex, featurizer: Featurizer) -> None:
    """A version 1 folder goes on only if this encoder gives some of its features again."""
    done = sorted(filter(store.holds, store.entries().values()), key=lambda entry: entry["frames"])
    by_source = {utterance.source: utterance for utterance in index}
    by_id = {utterance.id: utterance for utterance in by_source.values()}  # if the corpus moved

    def audio_of(entry: Entry) -> Utterance:
        if entry["source"] in by_source:
            return by_source[entry["source"]]
        stored = Utterance(entry["id"], entry["source"])
        return stored if os.path.exists(stored.path) else by_id.get(stored.id, stored)

    files = store.description["files"]
    precision = store.description["precision"]
    samples = ((audio_of(entry), read_features(store.out, files, entry["place"])) for entry in done)
    require(
        not done or reproduces(featurizer.one, samples, precision),
        f"{store.out} holds other features: this checkpoint does not give them again, or their "
        "audio is gone. Choose another out=.",
    )


def own_shard(shard: int | None, shards: int | None) -> tuple[int, int]:
    """Under torchrun, the ranks divide whatever shard they were given."""
    info = RankInfo.current()
    shards = shards or 1
    return (shard or 0) + shards * info.rank, shards * info.size


def _remaining(
    index: CorpusIndex,
    names: Names,
    store: FeatureStore,
    featurizer: Featurizer,
    shard: int,
    shards: int,
) -> tuple[np.ndarray, int]:
    """This shard's rows that still need writing, and how many do not."""
    entries = store.entries()
    rows = []
    seen = set()
    unsure = {}  # by row: the entries whose audio may have changed
    for row, utterance in enumerate(index):
        name = names(utterance)
        if stable_hash(name) % shards != shard or name in seen:
            continue
        seen.add(name)
        if name not in entries or not store.holds(entries[name]):
            rows.append(row)
        elif _may_have_changed(store, entries[name], utterance):
            unsure[row] = entries[name]
    stale = _stale(index, unsure, store, featurizer)
    if stale:
        logger.info(
            f"The audio of {counted(len(stale), 'utterance')} has changed since it was extracted."
        )
        store.withdraw([unsure[row] for row in stale])
    return np.array(sorted(rows + stale), np.int64), len(seen) - len(rows) - len(stale)


def _may_have_changed(store: FeatureStore, entry: Entry, utterance: Utterance) -> bool:
    """Audio that is only gone keeps its features."""
    if entry["source"] != utterance.source:
        return True
    if "stamp" not in entry:
        return predates(store.out, store.files, entry, utterance)
    return file_stamp(utterance.path) not in (None, entry["stamp"])


def _stale(
    index: CorpusIndex, unsure: dict[int, Entry], store: FeatureStore, featurizer: Featurizer
) -> list[int]:
    """The rows whose audio differs. Those that only moved, or were copied, are noted as such."""
    stale = []
    utterances = [index[row] for row in unsure]
    stamps = [file_stamp(utterance.path) for utterance in utterances]
    with contextlib.closing(audio_digests(utterances)) as digests:
        for row, stamp, (utterance, digest) in zip(unsure, stamps, digests, strict=True):
            entry = unsure[row]
            is_same = digest is not None and digest == entry.get("audio")
            if digest and not is_same and ("audio" not in entry or entry["note"]):
                # Version 1 has no digest, and a padded clip's is of the padded samples.
                features = read_features(store.out, store.files, entry["place"])
                precision = store.description["precision"]
                is_same = reproduces(featurizer.one, [(utterance, features)], precision)
            if is_same:
                store.record(entry | {"source": utterance.source, "audio": digest, "stamp": stamp})
                continue
            require(
                entry["source"] == utterance.source,
                f"{store.out} already has {entry['name']}, made from {entry['source']}, and "
                f"{utterance.source} would get the same name. Choose another out=.",
            )
            stale.append(row)
    return stale


def _description(config: ExtractConfig, featurizer: Featurizer) -> dict[str, Any]:
    return {
        "files": config.format,
        **describe_layer(str(config.checkpoint), featurizer),
        "log_mel_bins": BINS if config.log_mel else 0,
        "precision": config.precision,
    }


def describe_layer(checkpoint: str, featurizer: Featurizer) -> dict[str, Any]:
    geometry = featurizer.geometry
    checkpoint = os.path.expanduser(checkpoint)
    return {
        "checkpoint": os.path.abspath(checkpoint) if os.path.exists(checkpoint) else checkpoint,
        "weights": weights_digest(featurizer.model.weights_for(featurizer.layer)),
        "layer": featurizer.layer,
        "frame_shift_seconds": geometry.stride / SAMPLE_RATE,
        "first_frame_centre_seconds": geometry.centre(0) / SAMPLE_RATE,
    }
