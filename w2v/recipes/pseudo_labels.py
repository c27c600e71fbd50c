"""From untranscribed recordings to segments of speech with a recogniser's transcripts."""

import functools
import itertools
import logging
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from w2v.data.audio import vad
from w2v.data.audio.read import read_or_reject
from w2v.data.index import CorpusIndex
from w2v.data.stores.base import NOT_WANTED, Journal, Rejection, Row, Rows, Store
from w2v.data.utterance import Reject, Utterance
from w2v.data.workers import WorkerPool, available_cores
from w2v.inference.passes import Share, Work, run_pass
from w2v.inference.segments import Listed, segment_of
from w2v.inference.timed_text import confidence_of, text_of
from w2v.inference.transcription import Transcriber
from w2v.text.normalise import Normaliser
from w2v.training.distributed.process_group import ProcessGroup
from w2v.utils.log import counted, duration
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 2.0  # a pause this long ends a segment, and is dropped
_PIECE_SECONDS = 20.0
_VAD_THRESHOLD = 0.5
_STRETCH = 3600 * SAMPLE_RATE  # the most of a recording that a worker holds
_QUOTED_WORDS = 6  # in a row, by which a segment is taken for a validation utterance


class Notes(Store[Any]):
    """A small result for each row, kept in a journal so that a pass resumes."""

    def __init__(self, index: CorpusIndex, folder: Path, wanted: np.ndarray | None = None) -> None:
        self.rows = Rows(index)
        self._wanted = wanted  # the numbers of its rows; None: all
        self.out = folder
        self.lock_folders = []  # the run's own lock covers it
        self._journal = Journal(folder)
        self._rejects: list[Rejection] = []

    def groups(self) -> np.ndarray:
        numbers = np.arange(len(self.rows))
        is_wanted = self._wanted is None or np.isin(numbers, self._wanted)
        return np.where(is_wanted, numbers, NOT_WANTED)

    def missing(self, share: np.ndarray) -> np.ndarray:
        done = {entry["row"] for entry, _ in self._journal.entries()}
        return share[np.array([row.fingerprint not in done for row in self.rows.take(share)], bool)]

    def put(self, row: Row, result: Any) -> None:
        if isinstance(result, Reject):
            self._rejects.append((row.utterance.where, result.reason))
            return
        self.out.mkdir(parents=True, exist_ok=True)
        self._journal.append({"row": row.fingerprint, "result": result})

    def finish(self) -> list[Rejection]:
        return self._rejects

    def results(self) -> Iterator[tuple[Row, Any]]:
        found = {entry["row"]: entry["result"] for entry, _ in self._journal.entries()}
        return ((row, found[row.fingerprint]) for row in self.rows if row.fingerprint in found)


def speech_segments(
    index: CorpusIndex, rows: np.ndarray, folder: Path, longest_seconds: float, timeout: float
) -> Iterator[Utterance]:
    """These rows, cut at their pauses and without any text. Music, noise and silence give none."""
    piece_seconds = max(2, min(_PIECE_SECONDS, longest_seconds - 2 * _PAUSE_SECONDS))
    notes = Notes(index, folder / f"speech-{piece_seconds:g}", rows)

    def find_speech(todo: np.ndarray) -> Generator[tuple[int, Any], None, None]:
        search = functools.partial(_speech_in, piece_seconds)
        with WorkerPool(search, available_cores(), timeout) as pool:
            yield from ((row.number, spans) for row, spans in pool.map(notes.rows.take(todo)))

    run_pass(Work(find_speech, "finding speech"), notes, Share(0, 1), max_rejected_share=1)
    for row, spans in notes.results():
        recording = row.utterance._replace(id=notes.rows.distinct_id(row.utterance), text=None)
        for span in spans:
            start, end = (recording.elapsed(sample / SAMPLE_RATE) for sample in span)
            yield recording if span == [0, row.samples] else segment_of(recording, start, end)


def _speech_in(piece_seconds: float, row: Row) -> list[list[int]] | Reject:
    """Each piece's start and end, in samples. This runs in a worker."""
    if row.utterance.problem:
        return Reject(row.utterance.problem)
    spans = []
    for skipped in range(0, row.samples, _STRETCH):
        audio = read_or_reject(row.utterance, min(_STRETCH, row.samples - skipped), skipped)
        if isinstance(audio, Reject) and row.samples <= _STRETCH:
            return audio
        if not isinstance(audio, Reject):
            speech = vad.speech_probabilities(audio)
            pieces = vad.pieces(speech, _VAD_THRESHOLD, _PAUSE_SECONDS, piece_seconds)
            spans += [[skipped + start, skipped + min(end, len(audio))] for start, end in pieces]
    # A short pause stays at the edges too, so that a clip of one utterance stays whole.
    if spans and spans[0][0] < _PAUSE_SECONDS * SAMPLE_RATE:
        spans[0][0] = 0
    if spans and row.samples - spans[-1][1] < _PAUSE_SECONDS * SAMPLE_RATE:
        spans[-1][1] = row.samples
    return spans


def transcribe_segments(transcriber: Transcriber, notes: Notes, group: ProcessGroup) -> None:
    """On every rank. Each segment's note is its text and its confidence."""

    def transcribe(todo: np.ndarray) -> Generator[tuple[int, Any], None, None]:
        for row, words in transcriber.corpus(notes.rows.index, todo):
            if isinstance(words, Reject):
                yield row, words
            else:
                yield row, (text_of(words[0]), confidence_of(words[0]) or 0)
            group.any(True)

    group.watchdog.begin("the transcription of the unlabelled audio")
    work = Work(transcribe, "transcribing")
    run_pass(work, notes, Share(group.rank, group.size), max_rejected_share=1)
    # A rank that is done goes on voting, so that no wait is longer than one batch.
    while group.any(False):
        pass


def trusted_segments(
    notes: Notes, min_confidence: float, held_out: Iterable[str], normalise: Normaliser
) -> Iterator[Listed]:
    """Those that are sure enough, and quote none of the held-out transcripts.

    A clip that was cut from a longer recording has no file or length in common with it. Only its
    words show that the recording holds held-out audio.
    """

    def quotes(text: str) -> set[tuple[str, ...]]:
        words = normalise.words(text)
        return set(zip(*(words[n:] for n in range(_QUOTED_WORDS)), strict=False))

    forbidden = set(itertools.chain.from_iterable(map(quotes, held_out)))
    seconds = []
    unsure = 0
    quoting = 0
    for row, (text, confidence) in notes.results():
        if not text or confidence < min_confidence:
            unsure += 1
        elif quotes(text) & forbidden:
            quoting += 1
        else:
            seconds.append(row.seconds)
            yield Listed(row.utterance._replace(text=text), confidence)
    logger.info(
        f"Kept the transcripts of {counted(len(seconds), 'segment')}, {duration(sum(seconds))}. "
        f"Left out: {unsure} with a confidence under {min_confidence:.2f}, and {quoting} that "
        "quote the validation set."
    )
