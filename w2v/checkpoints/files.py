"""The files that a checkpoint's name stands for, which no output may replace."""

import os
from collections.abc import Iterator
from pathlib import Path

from w2v.checkpoints.folder import BEST, LAST, numbered
from w2v.checkpoints.native import FROZEN_FILE
from w2v.errors import import_extra

_RUN_FILES = """
    config.yaml metrics.jsonl rejected.tsv train.log data.index valid.index trace-rank*.json
    tracker.log wandb.json mlflow.json tensorboard/events.* augment.*.index
"""
_HUGGING_FACE_FILES = """
    *config.json vocab.json tokenizer.json added_tokens.json special_tokens_map.json *.index.json
    model*.safetensors pytorch_model*.bin adapter.*.safetensors adapter.*.bin
"""


def split_language(name: str) -> tuple[str, str | None]:
    """MMS's language follows a colon, as in hf:NAME:fra and FOLDER:fra. A real path stays whole."""
    source, _, language = name.rpartition(":")
    if name.startswith("hf:"):
        return (name, None) if source == "hf" else (source, language)
    is_folder = source and os.path.isfile(os.path.expanduser(f"{source}/config.json"))
    if is_folder and not os.path.exists(os.path.expanduser(name)):
        return source, language
    return name, None


def checkpoint_files(checkpoint: str | os.PathLike[str]) -> Iterator[Path]:
    """For one checkpoint of a run, also the rest of that run."""
    name, _ = split_language(os.fspath(checkpoint))
    if name.startswith("hf:"):
        cache = import_extra("huggingface_hub.constants", "hf").HF_HUB_CACHE
        model = name[3:].partition("@")[0].replace("/", "--")
        yield from Path(cache, f"models--{model}").rglob("*")
        return
    path = Path(os.path.realpath(os.path.expanduser(name)))
    yield path
    if (path / "config.json").is_file():
        yield from _matching(path, _HUGGING_FACE_FILES)
        yield from _matching(path.parent, _HUGGING_FACE_FILES)  # a Trainer's tokenizer is there
    elif path.is_dir():
        yield from _checkpoints_in(path)
        yield from run_files(path)
    else:
        yield from Path(name).expanduser().parent.glob("dict.*.txt")  # fairseq's tokens
    yield from files_of_run_around(path)


def files_of_run_around(path: Path) -> Iterator[Path]:
    """Nothing, unless `path` is the checkpoints/ of a run, or is in it."""
    for folder in (path, path.parent):
        if folder.name == "checkpoints" and is_run(folder.parent):
            yield from run_files(folder.parent)


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / "data.index")


def run_files(run: Path) -> Iterator[Path]:
    """All that training writes, replaces or deletes in its folder."""
    yield from _matching(run, _RUN_FILES)
    yield from _checkpoints_in(run / "checkpoints")
    yield from (run / "frozen-features").rglob("*")


def _checkpoints_in(folder: Path) -> list[Path]:
    return [*numbered(folder), folder / LAST, folder / BEST, folder / FROZEN_FILE]


def _matching(folder: Path, patterns: str) -> Iterator[Path]:
    for pattern in patterns.split():
        yield from folder.glob(pattern)
