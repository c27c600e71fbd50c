"""A run's folder: its lock, its snapshot of the corpus, and whether the run in it may go on."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from w2v.checkpoints.files import is_run
from w2v.checkpoints.folder import CheckpointWriter, newest_whole
from w2v.checkpoints.loading import read_outline
from w2v.checkpoints.native import Checkpoint
from w2v.data.corpus import Corpus, Indexes, scan_corpora
from w2v.data.index import CorpusIndex
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.tasks.base import Task, Vocabulary
from w2v.training.config import TrainConfig
from w2v.training.resume import ADVICE, check_recipe, check_vocabulary, reconcile
from w2v.utils.files import remove_partial_files, write_text
from w2v.utils.locks import locked
from w2v.utils.log import muted
from w2v.utils.settings import map_nested
from w2v.utils.stored import DamagedFile

logger = logging.getLogger(__name__)


class RunFolder:
    """Only rank 0 writes here."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.path = config.run_path
        self.writer = CheckpointWriter(self.path / "checkpoints", config.trainer.keep_checkpoints)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        def give_way() -> None:
            logger.error(f"error: another machine has taken over {self.path}, so this run ends.")
            os._exit(1)  # without a save, which would land among the other's checkpoints

        with locked(self.path / ".lock", self.path, "run_dir", "run", give_way):
            if not is_run(self.path) and not newest_whole(self.writer.folder, verify=False):
                self._check_is_unused()  # before anything is written, the log included
            try:
                yield
            finally:
                self.writer.close()

    def prepare(self, task: Task) -> tuple[Path | None, list[str], Vocabulary]:
        """Check a resume and index the corpus.

        Returns the checkpoint, the indexes' names, and what the task takes from the transcripts.
        """
        for folder in (self.path, self.writer.folder):
            remove_partial_files(folder)
        path, checkpoint = newest_whole(self.writer.folder) or (None, None)
        if path and checkpoint:
            checkpoint.check_resumable(path)
            check_recipe(checkpoint, self.config)
            indexes = self._resumable(checkpoint)
            if not checkpoint.trusts_index:
                rebuilt = task.rebuild_vocabulary(checkpoint.vocabulary, _text_of(task, indexes))
                rebuilt = without_held_out(self.config, task, indexes, rebuilt)
                check_vocabulary(checkpoint.vocabulary, rebuilt)
            vocabulary = checkpoint.vocabulary
            self.writer.continue_from(path, checkpoint)
        else:
            indexes = scan_corpora(self.config)
            vocabulary = first_vocabulary(self.config, task, indexes)
            vocabulary = without_held_out(self.config, task, indexes, vocabulary)
        for name, index in indexes.items():
            index.save(self._index_path(name))
        if not checkpoint:  # a resume may yet be refused for its weights
            self.write_settings()
        return path, list(indexes), vocabulary

    def write_settings(self) -> None:
        settings = map_nested(_escaped, self.config.to_dict())
        write_text(self.path / "config.yaml", OmegaConf.to_yaml(settings))

    def load_indexes(self, names: list[str]) -> Indexes:
        for name in names:
            require(
                self._index_path(name).is_file(),
                f"This machine does not see rank 0's {self.path}. Put run_dir on a file system "
                "that all nodes share.",
            )
        return {name: CorpusIndex.load(self._index_path(name), verify=False) for name in names}

    def _check_is_unused(self) -> None:
        for name in ("config.yaml", "metrics.jsonl", "rejected.tsv"):
            require(
                not (self.path / name).exists(),
                f"{self.path} has a {name} that is not a w2v run's. Choose another run_dir.",
            )
        require(
            self.config.init_from or not any(self.path.glob("checkpoint*.pt")),
            f"{self.path} holds another toolkit's checkpoints, which w2v cannot resume. Start from "
            "one's weights with init_from=, or choose another run_dir.",
        )

    def _resumable(self, checkpoint: Checkpoint) -> Indexes:
        digests = checkpoint.corpus
        sources = [checkpoint.config[name] for name in ("data", "valid")]
        trusted = checkpoint.trusts_index and sources == [self.config.data, self.config.valid]
        try:
            indexes = scan_corpora(self.config)
        except W2VError as error:
            if not trusted:
                raise
            logger.warning(f"This run keeps its own index. A new run would be refused: {error}")
            return {name: self._stored_index(name) for name in digests}
        for name in sorted(set(indexes) ^ set(digests)):
            began = "with" if name in digests else "without"
            raise W2VError(f"The run in {self.path} began {began} {name}=. {ADVICE}")
        for name, index in indexes.items():
            if trusted or index.digest() != digests[name]:
                indexes[name] = reconcile(name, self._stored_index(name), index, trusted)
        return indexes

    def _stored_index(self, name: str) -> CorpusIndex:
        try:
            return CorpusIndex.load(self._index_path(name))
        except DamagedFile as error:
            raise W2VError(f"The corpus in {name}= has changed. {ADVICE}") from error

    def _index_path(self, name: str) -> Path:
        return self.path / f"{name}.index"


def first_vocabulary(config: TrainConfig, task: Task, indexes: Indexes) -> Vocabulary:
    if config.init_from:
        with muted():  # loading its weights says it all
            source = read_outline(config.init_from)
        task.inherit(source.task, source.vocabulary)
    return task.build_vocabulary(_text_of(task, indexes))


def _text_of(task: Task, indexes: Indexes) -> Iterable[Utterance]:
    if task.reads_validation_text():
        return itertools.chain(indexes["data"], indexes.get("valid", ()))
    return indexes["data"]


def without_held_out(
    config: TrainConfig, task: Task, indexes: Indexes, vocabulary: Vocabulary
) -> Vocabulary:
    """What is held out depends on what the task admits, and that on the vocabulary."""
    if "valid" in indexes or not task.counts_transcripts:
        return vocabulary
    with torch.random.fork_rng(devices=[]):  # the heads are built again, on every rank alike
        task.set_vocabulary(vocabulary)
    training, _ = Corpus(config, task, indexes).split()
    if not len(training):  # the plan will say why
        return vocabulary
    return task.recount(vocabulary, (training.index[row] for row in training.rows))


def _escaped(value: Any) -> Any:
    """OmegaConf would take ${ in a path for an interpolation."""
    return value.replace("${", "\\${") if isinstance(value, str) else value
