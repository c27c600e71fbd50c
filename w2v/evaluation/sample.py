"""The audio that an encoder is scored on, and what its labels give: texts, words and triphones."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from w2v.data.index import UNUSABLE, CorpusIndex, stable_hash
from w2v.data.selection import commonest_reason
from w2v.data.sources.config import SourceConfig
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.evaluation.abx import Triphone
from w2v.inference.alignments import Alignments, Span, ctm_names, read_ctm
from w2v.inference.extract import ALL
from w2v.text.normalise import Normaliser
from w2v.utils.log import counted, duration
from w2v.utils.settings import SAMPLE_RATE, as_paths, as_typed, check_range, free_setting, setting

logger = logging.getLogger(__name__)

Features = dict[int, Tensor]  # one layer's [T, C], by the utterance's row
Label = TypeVar("Label")

_SPEAKERS_AT_ONCE = 20
_LONGEST_GAP = 0.015  # seconds between two phones that touch, but for the rounding of their times
_SLACK_SECONDS = 0.1  # by which an aligner's frames may pass the end of the audio
_LONGEST_TRANSCRIBED = 60  # seconds; CTC's memory grows with the square of the length
_normalise = Normaliser.from_setting("all")


@dataclass
class EvaluationConfig(SourceConfig):
    data: Any = setting(None, "audio to score on, with any transcripts", True, role="corpus")
    phones: Any = setting(None, "CTM files of its phones, for ABX and PNMI", True, role="input")
    words: Any = setting(None, "CTM files of its words, for word retrieval", True, role="input")
    layer: Any = free_setting(ALL, "the layers to score: c, z, block.N, [several] or all", True)
    minutes: float = free_setting(30.0, "longer data is sampled down to about this length")
    silences: list[str] = free_setting(
        ["sil", "sp", "spn", "nsn", "pau", "epi", "h#", "<eps>"],
        "the labels in phones= and words= that are no speech, in upper or lower case",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data = as_paths(self.data)
        self.phones = as_paths(self.phones)
        self.words = as_paths(self.words)
        check_range("", self, "minutes", above=0, below=1e6)


class Stretch(NamedTuple):
    row: int  # in the index
    start: float  # seconds
    end: float


class Sample:
    def __init__(self, config: EvaluationConfig, index: CorpusIndex) -> None:
        self.config = config
        self.index = index
        self.rows = _choose_rows(config, index)
        self.utterances = {row: index[row] for row in self.rows.tolist()}
        self.speakers = {row: _speaker(one) for row, one in self.utterances.items()}
        names = {name for one in self.utterances.values() for name in ctm_names(one)}
        self.phones = Alignments(config.phones or [], only=names)
        word_times = Alignments(config.words or [], only=names)
        self.texts: dict[int, str] = {}
        self.words: list[tuple[str, Stretch]] = []
        self.triphones: list[tuple[Triphone, Stretch]] = []
        for row, utterance in self.utterances.items():
            text = _normalise(utterance.text or "")
            if text and index.samples[row] <= _LONGEST_TRANSCRIBED * SAMPLE_RATE:
                self.texts[row] = text
            for start, end, label in self._spoken(row, "words", word_times):
                if word := _normalise(label):
                    self.words.append((word, Stretch(row, start, end)))
            self.triphones += self._triphones(row)
        speakers = set(self.speakers.values()) - {""}
        by_folder = speakers and not any(one.speaker for one in self.utterances.values())
        logger.info(
            f"Scoring {duration(3600 * index.hours(self.rows))}: {len(self.rows)} of "
            f"{counted(len(index), 'utterance')}, by {counted(len(speakers), 'known speaker')}"
            + (f" (taken from folders' names, such as {min(speakers)})." if by_folder else ".")
        )

    def _spoken(self, row: int, key: str, alignments: Alignments) -> list[Span]:
        """An utterance's words or phones in order, without its silences."""
        spans = sorted(alignments.of(self.utterances[row]))
        seconds = self.index.samples[row] / SAMPLE_RATE
        if spans and spans[-1][0] > seconds + _SLACK_SECONDS:
            raise W2VError(
                f"{key}={as_typed(getattr(self.config, key))} has {spans[-1][2]} at "
                f"{spans[-1][0]:g} s of {self.utterances[row].id}, which lasts {seconds:.2f} s. "
                "Give times in seconds from the start of the utterance."
            )
        silences = {label.lower() for label in self.config.silences}
        return [span for span in spans if span[2].lower() not in silences]

    def _triphones(self, row: int) -> Iterator[tuple[Triphone, Stretch]]:
        phones = self._spoken(row, "phones", self.phones)
        require(
            self.speakers[row] or not phones,
            f"ABX needs speakers, but {as_typed(self.config.data)} names none for "
            f"{self.utterances[row].id}. Give a list with a speaker column, or leave out phones=.",
        )
        for before, phone, after in zip(phones, phones[1:], phones[2:], strict=False):
            if max(phone[0] - before[1], after[0] - phone[1]) < _LONGEST_GAP:
                triphone = Triphone((before[2], after[2]), phone[2], self.speakers[row])
                yield triphone, Stretch(row, before[0], after[1])


def cut(
    labelled: list[tuple[Label, Stretch]], features: Features, stride: int
) -> list[tuple[Label, Tensor]]:
    """The frames whose middle lies in each stretch, as fastabx takes them, and at least one."""
    items = []
    for label, (row, *times) in labelled:
        if (x := features.get(row)) is not None:
            start, end = (round(time * SAMPLE_RATE) / stride - 0.5 for time in times)
            first = min(max(0, math.ceil(start)), len(x) - 1)
            items.append((label, x[first : max(first, math.floor(end)) + 1]))
    return items


def _choose_rows(config: EvaluationConfig, index: CorpusIndex) -> np.ndarray:
    """A random sample that depends only on the ids. Utterances with more kinds of label come first.

    It takes a few speakers at a time, because ABX needs several utterances of each.
    """
    files = {key: getattr(config, key) for key in ("phones", "words") if getattr(config, key)}
    timed = {key: {name for name, _ in read_ctm(paths)} for key, paths in files.items()}
    labels = np.zeros((len(index), 1 + len(timed)), bool)
    speakers = np.zeros(len(index), np.int64)
    for row, utterance in enumerate(index):
        names = ctm_names(utterance)
        labels[row] = bool(utterance.text), *(not ids.isdisjoint(names) for ids in timed.values())
        speakers[row] = stable_hash(_speaker(utterance))
    for (key, ids), has_times in zip(timed.items(), labels.T[1:], strict=True):
        require(
            has_times.any(),
            f"{key}={as_typed(files[key])} has no utterance of {as_typed(config.data)}. Its first "
            f"field must be an id, such as {ctm_names(index[0])[1]}, but it has "
            f"{min(ids, default='no lines')}.",
        )
    most = config.minutes * 60 * SAMPLE_RATE
    teams = np.unique(speakers, return_inverse=True)[1] // _SPEAKERS_AT_ONCE
    rows = np.lexsort((index.keys, teams, -labels.sum(1)))
    rows = rows[(index.samples[rows] != UNUSABLE) & (index.samples[rows] <= most)]
    if not len(rows):
        too_long = f"too long: over minutes={config.minutes:g}, so raise that or cut the audio"
        why = commonest_reason((one.where, one.problem or too_long) for one in index)
        raise W2VError(f"Nothing in {as_typed(config.data)} can be scored. {why}")
    return np.sort(rows[: 1 + index.samples[rows].cumsum().searchsorted(most)])


def _speaker(utterance: Utterance) -> str:
    """The list's, or else the folder that the file is named after, as in LibriSpeech and VCTK."""
    *folders, file = utterance.id.split("/")
    prefix = re.split("[-_]", file)[0]
    return utterance.speaker or (prefix if prefix in folders else "")
