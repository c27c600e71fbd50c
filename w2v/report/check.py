"""What a run would make of a corpus, without training."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from w2v.checkpoints.loading import load_pretrained
from w2v.data.audio.read import read_or_reject
from w2v.data.corpus import Corpus, describe_plans, length_limits, scan_corpora
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.rejects import rejects_table
from w2v.data.selection import Selection
from w2v.data.utterance import Reject, Utterance, kind_of
from w2v.data.workers import WorkerPool, available_cores
from w2v.tasks import build_task
from w2v.tasks.asr.finetuning import FinetuningTask, task_of
from w2v.text.token_report import difference
from w2v.training.config import TrainConfig
from w2v.utils.files import write_text
from w2v.utils.log import bar, counted, duration
from w2v.utils.settings import SAMPLE_RATE, setting

logger = logging.getLogger(__name__)

_DECODE_UP_TO_HOURS = 20
_EXAMPLES_SHOWN = 5
_LONG_SECONDS = 120
_EDGES = (0, 0.5, 1, 2, 4, 6, 8, 10, 12, 15, 20, 30, 60, 600)


@dataclass
class CheckConfig:
    decode: bool | None = setting(
        None, "read every sample too; null: for up to 20 hours", common=True
    )
    out: str | None = setting(None, "a file for the whole list of rejects", common=True)


def check(config: TrainConfig, options: CheckConfig) -> None:
    decode = options.decode
    out = options.out
    task = build_task(config.task, config.model)
    length_limits(config, task)
    indexes = scan_corpora(config)
    task.set_vocabulary(task.build_vocabulary(indexes["data"]))
    if isinstance(task, FinetuningTask) and config.init_from:
        _compare_vocabularies(config.init_from, task)
    corpus = Corpus(config, task, indexes)
    rejected = list(corpus.rejections())
    if decode is None:
        decode = sum(index.hours() for index in corpus.indexes.values()) <= _DECODE_UP_TO_HOURS
    for name, selection in corpus.selections.items():
        _describe(name, selection.index)
        if decode:
            rejected += _decoding_rejects(selection, config.loader.timeout_seconds)
    _describe_rejects(rejected)
    if out:
        write_text(Path(out).expanduser(), rejects_table(rejected))
    if not decode:
        logger.info(
            "Only headers were read. Add decode=true to find NaN, silence and damage inside files."
        )
    train, valid = corpus.plans(config.trainer.batch_seconds)
    last_update = config.trainer.last_update(train.updates_per_epoch)
    logger.info("\n" + "\n".join(describe_plans(train, valid, last_update)))
    logger.info(f"padding: {train.padding():.1%} of each batch, on average")


def length_histogram(index: CorpusIndex) -> list[tuple[str, int]]:
    """Utterances per range of lengths, without the empty ranges at either end."""
    seconds = index.samples[index.samples != UNUSABLE] / SAMPLE_RATE
    counts = np.histogram(seconds, [*_EDGES, np.inf])[0]
    labels = [f"{low}-{high} s" for low, high in itertools.pairwise(_EDGES)] + [f"{_EDGES[-1]}+ s"]
    used = np.flatnonzero(counts)
    return (
        list(zip(labels, counts.tolist(), strict=True))[used[0] : used[-1] + 1] if len(used) else []
    )


def _compare_vocabularies(checkpoint: str, task: FinetuningTask) -> None:
    if recogniser := load_pretrained(checkpoint).recogniser:
        theirs = task_of(recogniser).token_names(recogniser.vocabulary)
        logger.info(difference(theirs, task.token_names(task.vocabulary), task.normalise))


def _describe(name: str, index: CorpusIndex) -> None:
    logger.info(f"\n{name}: {counted(len(index), 'utterance')}, {duration(3600 * index.hours())}")
    histogram = length_histogram(index)
    for label, count in histogram:
        share = count / max(count for _, count in histogram)
        logger.info(f"  {label:>9} {count:9} {'#' * math.ceil(40 * share)}")
    rates, counts = np.unique(index.rates[index.samples != UNUSABLE], return_counts=True)
    logger.info(
        "rates: " + ", ".join(f"{rate} Hz ({n})" for rate, n in zip(rates, counts, strict=True))
    )
    if slow := int((~index.seekable & (index.samples > _LONG_SECONDS * SAMPLE_RATE)).sum()):
        logger.info(
            f"{slow} long recordings are in a format that is decoded from the start for every "
            "crop. They would load much faster as FLAC."
        )


def _describe_rejects(rejected: list[tuple[str, str]]) -> None:
    logger.info(f"\nrejected: {len(rejected)}")
    examples = defaultdict(list)
    for where, reason in rejected:
        examples[kind_of(reason)].append((where, reason))
    for kind, found in sorted(examples.items(), key=lambda item: -len(item[1])):
        logger.info(f"  {kind}: {len(found)}")
        for where, reason in found[:_EXAMPLES_SHOWN]:
            logger.info(f"    {where} ({reason.partition(': ')[2]})")
        if len(found) > _EXAMPLES_SHOWN:
            logger.info("    ... (out=FILE writes the whole list)")


def _decoding_rejects(selection: Selection, timeout: float) -> Iterator[tuple[str, str]]:
    utterances = (selection.index[row] for row in selection.rows)
    with (
        WorkerPool(_decode, min(16, available_cores()), timeout) as pool,
        bar("decoding", "file", len(selection)) as progress,
    ):
        for utterance, verdict in pool.map(utterances):
            progress.update()
            if verdict:
                yield utterance.where, verdict.reason


def _decode(utterance: Utterance) -> Reject | None:
    audio = read_or_reject(utterance)
    return audio if isinstance(audio, Reject) else None
