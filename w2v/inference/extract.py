"""Writing a layer's features for a whole corpus."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from w2v.checkpoints.loading import load_pretrained
from w2v.data.batch import Example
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
from w2v.inference.featurizer import PRECISIONS, Featurizer, apply_precision
from w2v.models.log_mel import BINS, LogMel
from w2v.ops.backend import tuned_for
from w2v.tasks.asr.finetuning import task_of
from w2v.training.distributed.process_group import RankInfo
from w2v.utils.devices import DEVICES, pick_device
from w2v.utils.log import bar, counted
from w2v.utils.outputs import Output
from w2v.utils.places import file_stamp
from w2v.utils.settings import (
    CHECKPOINT_HELP,
    MOST_WORKERS,
    SAMPLE_RATE,
    CommandConfig,
    as_paths,
    check_choice,
    check_limit,
    check_range,
    free_setting,
    setting,
)

logger = logging.getLogger(__name__)

ALL = "all"  # as `layer`
FeaturesOf = Callable[[Example], np.ndarray]


@dataclass
class CorpusPassConfig(CommandConfig, SourceConfig):
    """A job that takes each utterance of a corpus, or of its share, through a model."""

    precision: str = setting("fp32", "fp32, bf16, fp16, or int8 on a CPU")
    device: str = free_setting("auto", "auto, cpu or cuda")
    batch_seconds: float = free_setting(
        60.0, "audio in one forward pass; it halves if memory runs out"
    )
    workers: int = free_setting(2, "processes that read audio")
    shard: int | None = free_setting(None, "this job's part of the corpus, from 0")
    shards: int | None = free_setting(None, "the number of parts, for array jobs")
    max_rejected_share: float = free_setting(
        0.9, "the command fails if more utterances are rejected"
    )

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
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True, role="checkpoint")
    data: Any = setting(
        None, "a folder, an audio file, a list, or [several]", common=True, role="corpus"
    )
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
        require(
            self.checkpoint and self.data and self.out,
            "Say what to do: w2v extract checkpoint=RUN data=AUDIO out=FOLDER.",
        )
        check_choice("", self, "format", WRITERS)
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

    def resumes(self) -> bool:
        out = Path(str(self.out)).expanduser()
        folders = [path for path in out.glob("*") if path.is_dir()] if self.has_several else [out]
        return bool(folders) and all(map(is_feature_folder, folders))

    def output(self) -> Output:
        out = Path(str(self.out)).expanduser()
        folders = list(out.glob("*")) if self.has_several else [out]
        files: Iterable[Path] = [own / name for own in folders for name in (DESCRIPTION, *TABLES)]
        if not self.resumes():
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
    names = Names(index, spaces=config.format != "kaldi")
    out = config.output().path
    require(
        not (config.has_several and is_feature_folder(out)),
        f"{out} holds one layer's features. For several, choose another out=.",
    )
    with tuned_for(featurizer.device), contextlib.ExitStack() as stack:
        jobs = {}
        for layer in featurizer.layers:
            folder = out / layer if config.has_several else out
            description = _description(config, featurizer, layer)
            store = FeatureStore(folder, description, *own_shard(config.shard, config.shards))
            stack.enter_context(store.locked())
            jobs[layer] = _LayerJob(config, featurizer, index, names, store)
        with contextlib.ExitStack() as writers:
            for job in jobs.values():
                writers.callback(job.writer.close)
            _write_features(config, featurizer, index, jobs)
        for job in jobs.values():
            job.store.write_tables()
    if config.has_several:
        logger.info(f"{out} has a folder for each of: {', '.join(jobs)}.")
    max(reversed(jobs.values()), key=lambda job: (len(job.rejected), len(job.todo))).report()
    return out


def load_featurizer(
    checkpoint: str, layer: Any, device_name: str, precision: str, batch_seconds: float
) -> Featurizer:
    device = pick_device(device_name, RankInfo.current().local_rank)
    pretrained = load_pretrained(checkpoint)
    recogniser = pretrained.recogniser
    model = (recogniser or pretrained.model).to(device)
    layers = as_paths(layer) or [task_of(recogniser).default_layer if recogniser else "c"]
    if layer == ALL:
        layers = [name for name in model.layer_names() if name != "codes"]
    return Featurizer(model, layers, apply_precision(model, precision), batch_seconds)


class _LayerJob:
    """What one layer's folder still lacks, and the writing of it."""

    def __init__(
        self,
        config: ExtractConfig,
        featurizer: Featurizer,
        index: CorpusIndex,
        names: Names,
        store: FeatureStore,
    ) -> None:
        self.config = config
        self.store = store
        self.names = names
        self.layer = store.description["layer"]
        self.geometry = featurizer.model.layer_geometry(self.layer)
        self._log_mel = LogMel(self.geometry) if config.log_mel else None
        self._featurizer = featurizer
        if store.description["version"] == 1:
            _check_same_encoder(store, index, self.of_audio)
        share = own_shard(config.shard, config.shards)
        self.todo, self.finished = _remaining(index, names, store, self.of_audio, *share)
        self.wanted = {names(index[row]) for row in self.todo}
        self.rejected: list[tuple[str, str]] = []
        self._padded = 0
        self._pending: dict[str, Entry] = {}
        rate = SAMPLE_RATE / self.geometry.stride
        self.writer = WRITERS[config.format](store.out, store.scratch, rate, self._on_written)

    def of_audio(self, example: Example) -> np.ndarray:
        return self._pooled(self._featurizer.one(example, self.layer))

    def write(self, example: Example, features: np.ndarray, stamp: object, is_short: bool) -> None:
        utterance = example.utterance
        if (name := self.names(utterance)) not in self.wanted:
            return
        if self._log_mel:
            features = np.hstack([features, self._log_mel.of(torch.from_numpy(example.audio))])
        features = self._pooled(features)
        if self.config.precision == "fp16" and self.layer != "codes":
            features = features.astype(np.float16)
        if not np.isfinite([features.min(), features.max()]).all():
            self.reject(utterance, f"features not finite: in {self.config.precision}")
            return
        self._padded += is_short
        self._pending[name] = self._entry(utterance) | {
            "frames": len(features),
            "note": "padded to one frame" if is_short else "",
            "audio": audio_digest(example.audio),
            "stamp": stamp,
        }
        self.writer.write(name, features[0] if self.config.pool else features)

    def reject(self, utterance: Utterance, reason: str) -> None:
        if self.names(utterance) in self.wanted:
            self.rejected.append((utterance.where, reason))
            self.store.record(self._entry(utterance) | {"reason": reason})

    def report(self) -> None:
        out = self.store.out
        where = f"each layer's folder in {out.parent}" if self.config.has_several else out
        rejected = self.rejected
        total = len(self.todo) + self.finished
        if rejected and len(rejected) == total:
            raise W2VError(f"Every utterance was rejected. {commonest_reason(rejected)}")
        logger.info(
            f"Wrote {counted(len(self.todo) - len(rejected), 'utterance')} to {where}; "
            f"{self.finished} {'was' if self.finished == 1 else 'were'} there already."
        )
        centre = self.geometry.centre(0) / SAMPLE_RATE
        shift = self.geometry.stride / SAMPLE_RATE
        if not self.config.pool:
            logger.info(
                f"Frame t is centred {centre:g} + {shift:g} * t seconds into its utterance."
            )
        if self._padded:
            clips = counted(self._padded, "short clip")
            logger.info(f"Padded {clips} to one frame; see utterances.tsv.")
        if rejected:
            check_enough_done(rejected, total, self.config.max_rejected_share)
            logger.warning(
                f"rejected {len(rejected)} of {counted(total, 'utterance')}; see "
                f"{out / REJECTS}. {commonest_reason(rejected)}"
            )

    def _pooled(self, features: np.ndarray) -> np.ndarray:
        if not self.config.pool:
            return features
        return features.mean(0, np.float64, keepdims=True).astype(np.float32)

    def _entry(self, utterance: Utterance) -> Entry:
        return {"name": self.names(utterance), "id": utterance.id, "source": utterance.source}

    def _on_written(self, name: str, place: str) -> None:
        self.store.record(self._pending.pop(name) | {"place": place})


def _write_features(
    config: ExtractConfig, featurizer: Featurizer, index: CorpusIndex, jobs: dict[str, _LayerJob]
) -> None:
    todo = np.unique(np.concatenate([job.todo for job in jobs.values()]))
    layers = [layer for layer, job in jobs.items() if len(job.todo)]
    finished = min(job.finished for job in jobs.values())
    # Taken before the audio is read, so that a file that changes meanwhile is looked at again.
    stamps = {path: file_stamp(path) for path in {index[row].path for row in todo}}
    usable = todo[index.samples[todo] != UNUSABLE]
    is_short = index.samples[usable] < featurizer.geometry.receptive_field
    short = {index[row].source for row in usable[is_short]}

    def reject(rejects: list[tuple[Utterance, str]]) -> None:
        for job, (utterance, reason) in itertools.product(jobs.values(), rejects):
            job.reject(utterance, reason)
        progress.update(len(rejects))

    with (
        bar("extracting", "file", len(todo) + finished, finished) as progress,
        contextlib.closing(featurizer.read(index, usable, config.workers)) as batches,
    ):
        reject([(index[row], str(index[row].problem)) for row in np.setdiff1d(todo, usable)])
        for local in batches:
            reject(local.rejects)
            for example, layer, features in featurizer.of_layers(local, layers):
                own = example.utterance
                jobs[layer].write(example, features, stamps[own.path], own.source in short)
            progress.update(len(local.examples))


def _check_same_encoder(store: FeatureStore, index: CorpusIndex, features_of: FeaturesOf) -> None:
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
        not done or reproduces(features_of, samples, precision),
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
    features_of: FeaturesOf,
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
    stale = _stale(index, unsure, store, features_of)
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
    index: CorpusIndex, unsure: dict[int, Entry], store: FeatureStore, features_of: FeaturesOf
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
                is_same = reproduces(features_of, [(utterance, features)], precision)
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


def _description(config: ExtractConfig, featurizer: Featurizer, layer: str) -> dict[str, Any]:
    return {
        "files": config.format,
        **describe_layer(str(config.checkpoint), featurizer, layer),
        "log_mel_bins": BINS if config.log_mel else 0,
        "precision": config.precision,
        "pool": config.pool,
    }


def describe_layer(checkpoint: str, featurizer: Featurizer, layer: str) -> dict[str, Any]:
    model = featurizer.model.part_with(layer)
    geometry = model.layer_geometry(layer)
    checkpoint = os.path.expanduser(checkpoint)
    return {
        "checkpoint": os.path.abspath(checkpoint) if os.path.exists(checkpoint) else checkpoint,
        "weights": weights_digest(model.weights_for(layer)),
        "layer": layer,
        "frame_shift_seconds": geometry.stride / SAMPLE_RATE,
        "first_frame_centre_seconds": geometry.centre(0) / SAMPLE_RATE,
    }
