"""`w2v classify`: give each utterance a label, and score the labels."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from w2v.checkpoints import open_checkpoint
from w2v.data.sources.splits import subfolder_of
from w2v.data.utterance import Reject
from w2v.inference.journal_store import PublishingStore, recipe_of
from w2v.inference.passes import PassConfig, Work, check_before_work, run_pass, scan_corpus
from w2v.inference.scoring import ModelSource, RecognitionConfig, Scored, open_scorer
from w2v.models.classifier import Classifier
from w2v.tasks.classify import class_scores
from w2v.utils.files import as_tsv, json_line
from w2v.utils.log import results_on_stdout
from w2v.utils.outputs import Output
from w2v.utils.settings import CHECKPOINT_HELP, require_given, setting

logger = logging.getLogger(__name__)


@dataclass
class Config(RecognitionConfig, PassConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True, role="checkpoint")
    out: str | None = setting(
        None, "a .jsonl or .tsv file; null: the terminal", common=True, role="output"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_given(self, "w2v classify checkpoint=RUN data=AUDIO")


def run(config: Config) -> None:
    output = None
    if config.out:
        output = Output(Path(config.out).expanduser(), "a list of labels", [".jsonl", ".tsv"])
    checkpoint = open_checkpoint(str(config.checkpoint))
    with results_on_stdout(alone=not output):
        check_before_work(output, config, checkpoint)
        recipe = recipe_of(config, checkpoint)
        with open_scorer(checkpoint, config, Classifier) as scorer:
            rows = scan_corpus(config, output)
            store = _LabelStore(rows, config, output, recipe, "jsonl")
            store.labels = scorer.model.vocabulary["outputs"]
            work = Work(
                lambda todo: ((n, _probabilities(x)) for n, x in scorer.corpus(rows.index, todo)),
                doing="classifying",
                summary=lambda count: f"Classified {count}",
            )
            run_pass(work, store, config.share(), config.max_rejected_share)


def classify_audio(
    source: ModelSource, audio: Any, config: RecognitionConfig
) -> list[dict[str, Any]]:
    """For `w2v.classify`, which returns its answers and so needs no store."""
    with open_scorer(source, config, Classifier) as scorer:
        labels = scorer.model.vocabulary["outputs"]
        results = scorer.audio(audio, config, _probabilities)
        return [_answer(name, probabilities, labels) for name, probabilities in results]


class _LabelStore(PublishingStore[list[float]]):
    noun = "label"
    labels: list[str]

    def publish(self) -> None:
        self._write_lines(self._lines())
        pairs: Counter[tuple[str, str | None]] = Counter()
        for row, result in self.results():
            folder = subfolder_of(row.utterance.id)
            if label := row.utterance.label or (folder in self.labels and folder):
                pairs[label, _answer("", result, self.labels)["label"]] += 1
        if pairs:
            _log_scores(pairs, self.labels)

    def _lines(self) -> Iterator[str]:
        is_table = self.out.suffix.lower() == ".tsv"
        if is_table:
            yield as_tsv([["id", "label", *(f"p({label})" for label in self.labels)]])
        for row, result in self.results():
            answer = _answer(self.rows.distinct_id(row.utterance), result, self.labels)
            cells = [answer["probabilities"].get(label, "") for label in self.labels]
            yield (
                as_tsv([[answer["id"], answer["label"] or "", *cells]])
                if is_table
                else json_line(answer)
            )


def _probabilities(scored: Scored | Reject) -> list[float] | Reject:
    if isinstance(scored, Reject):
        return scored
    return [float(f"{p:.7g}") for p in torch.from_numpy(scored.logits[0]).softmax(0).tolist()]


def _answer(name: str, result: list[float] | Reject, labels: list[str]) -> dict[str, Any]:
    if isinstance(result, Reject):
        return {"id": name, "label": None, "probabilities": {}, "problem": result.reason}
    probabilities = dict(zip(labels, result, strict=True))
    return {"id": name, "label": labels[np.argmax(result)], "probabilities": probabilities}


def _log_scores(pairs: Counter[tuple[str, str | None]], known: list[str]) -> None:
    """By (label, answer). Audio that could not be read has no answer, and counts as wrong."""
    labels: Counter[str] = Counter()
    answers: Counter[str | None] = Counter()
    for (label, answer), count in pairs.items():
        labels[label] += count
        answers[answer] += count
    unknown = sorted(labels.keys() - set(known))
    if len(unknown) == len(labels):
        logger.warning(
            f"Nothing is scored, because the classifier has none of the data's labels, such as "
            f"{unknown[:5]}. If another column holds its kind of label, give columns.label=NAME."
        )
        return
    if unknown:
        logger.warning(
            f"The classifier lacks these labels, so they count as errors: {unknown[:20]}"
        )
    counts = np.array([(labels[name], answers[name], pairs[name, name]) for name in labels]).T
    scores = class_scores(*counts)
    logger.info(
        f"accuracy {scores['accuracy']:.2%} ({counts[2].sum()} of {pairs.total()}; majority "
        f"{scores['majority_accuracy']:.2%}), macro-F1 {scores['macro_f1']:.2%}"
    )
