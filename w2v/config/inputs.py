"""Every file that a job reads, for the guard on its output."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from w2v.checkpoints.files import checkpoint_files, run_files
from w2v.config.composer import Composed
from w2v.data.index import NONE, CorpusIndex
from w2v.data.source import SourceConfig
from w2v.data.sources import list_files, open_listing, validation_list
from w2v.data.stores.folder import TABLES
from w2v.data.stores.readers import DESCRIPTION, JOURNALS
from w2v.data.stores.units import units_files
from w2v.errors import W2VError
from w2v.utils.log import muted
from w2v.utils.places import is_url
from w2v.utils.settings import as_paths, flatten, from_dict

_CORPORA = ("data", "valid", "train", "test")
_CHECKPOINTS = ("checkpoint", "init_from")
_FILES = ("lexicon", "lm", "tokens", "den_graph", "alignments", "km", "text")
_NOT_READ = ("out", "run_dir", "layer", "plot")


def files_read(composed: Composed, resumes: bool = False) -> Iterator[str | Path]:
    """The audio comes last, since listing it takes longest.

    A job that `resumes` replaces only what it wrote itself, so its audio is not listed at every
    launch, and it may name its own checkpoint or config.yaml.
    """
    values = composed.values
    if not resumes:
        yield from composed.files
    for key, value in flatten(values).items():
        name = key.rpartition(".")[2]
        for item in value if isinstance(value, list) else [value]:
            if item and isinstance(item, str) and not (resumes and name in _CHECKPOINTS):
                yield from _named_by(name, item)

    groups = [values, values.get("probe") or {}]
    corpora = [corpus for group in groups for corpus in _corpora(group)]
    for source, config in corpora:
        with muted():  # the job says it all when it reads them
            files = list_files(source, config)
        yield from map(str, files)
    for source, config in [] if resumes else corpora:
        yield from _audio(source, config)
        if valid := validation_list(source, config):
            yield from _audio(valid, config)


def files_reported(runs: list[Path]) -> Iterator[str | Path]:
    """What `w2v report` reads of its runs, with the audio that it may picture."""
    for run in runs:
        yield from run_files(run)
        try:
            index = CorpusIndex.load(run / "data.index", verify=False)
        except W2VError:  # the report does without
            continue
        yield from index.shards
        if (index.block_shards == NONE).any():
            yield from (utterance.path for utterance in index)


def _named_by(name: str, value: str) -> Iterator[str | Path]:
    path = os.path.expanduser(value)
    if name in _CHECKPOINTS:
        yield from checkpoint_files(value)
    elif name == "features":
        yield from _feature_files(Path(path))
    elif name in ("units", "codebook"):
        yield path
        yield from units_files(Path(path))
    elif name == "plugins":
        yield getattr(sys.modules.get(value), "__file__", None) or path
    elif name in _FILES or (name not in _NOT_READ and ("/" in value or "." in value)):
        yield path


def _feature_files(folder: Path) -> Iterator[Path]:
    yield from (folder / name for name in (DESCRIPTION, *TABLES))
    yield from folder.glob(f"{JOURNALS}/*.jsonl")
    yield from (path for path in folder.rglob("*") if path.suffix in (".npy", ".h5context", ".ark"))


def _corpora(group: Mapping[str, Any]) -> list[tuple[str, SourceConfig]]:
    own = {field.name: group[field.name] for field in fields(SourceConfig) if field.name in group}
    config = from_dict(SourceConfig, own)
    clips = [as_paths(group.get("augment", {}).get(key)) or [] for key in ("noise", "rooms")]
    return [(source, config) for key in _CORPORA for source in as_paths(group.get(key)) or []] + [
        (source, config.for_other_corpus()) for sources in clips for source in sources
    ]


def _audio(source: str, config: SourceConfig) -> list[str]:
    paths = {}
    with muted():
        listing = open_listing(source, config)
        roots = replace(listing.roots, fetches_urls=False)  # no output can replace an object
        for utterance in () if is_url(roots.audio_root or "") else listing.rows:
            if utterance.path not in paths:
                try:
                    paths[utterance.path] = roots.locate(utterance.path)[0]
                except (OSError, ValueError):  # missing, so it cannot be lost
                    continue
    return list(paths.values())
