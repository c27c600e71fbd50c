"""From untranscribed recordings to segments of speech with a recogniser's transcripts."""

import functools
import itertools
import logging
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import numpy as np

from w2v.data.audio import vad
from w2v.data.audio.read import read_or_reject
from w2v.data.index import CorpusIndex
from w2v.data.stores.base import Row, Rows
from w2v.data.utterance import Reject, Utterance
from w2v.data.workers import WorkerPool, available_cores
from w2v.inference.journal_store import JournalStore
from w2v.inference.passes import Share, Work, run_pass
from w2v.inference.prepare import stretches_of
from w2v.inference.segments import Listed, segment_of
from w2v.inference.timed_text import confidence_of, text_of
from w2v.inference.transcription import Transcriber
from w2v.recipes.shared_pass import run_shared_pass
from w2v.text.normalise import Normaliser
from w2v.training.distributed.process_group import ProcessGroup
from w2v.utils.log import counted, duration
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 2.0  # a pause this long ends a segment, and is dropped
_PIECE_SECONDS = 20.0  # well below the length from which audio goes in windows
_VAD_THRESHOLD = 0.5  # Silero's own default
_QUOTED_WORDS = 6  # in a row, by which a segment is taken for a validation utterance

Spans = list[list[int]]  # each piece's start and end, in samples
Heard = tuple[str, float]  # a segment's text, and its confidence


def speech_segments(
    index: CorpusIndex, rows: np.ndarray, folder: Path, longest_seconds: float, timeout: float
) -> Iterator[Utterance]:
    """These rows, cut at their pauses and without any text. Music, noise and silence give none."""
    piece_seconds = max(2, min(_PIECE_SECONDS, longest_seconds - 2 * _PAUSE_SECONDS))
    store: JournalStore[Spans] = JournalStore(Rows(index), folder, f"{piece_seconds:g}", rows)

    def find_speech(todo: np.ndarray) -> Generator[tuple[int, Spans | Reject], None, None]:
        search = functools.partial(_speech_in, piece_seconds)
        with WorkerPool(search, available_cores(), timeout) as pool:
            yield from ((row.number, spans) for row, spans in pool.map(store.rows.take(todo)))

    run_pass(Work(find_speech, "finding speech"), store, Share(0, 1), max_rejected_share=1)
    for row, spans in store.results():
        recording = row.utterance._replace(id=store.rows.distinct_id(row.utterance), text=None)
        for span in [] if isinstance(spans, Reject) else spans:
            start, end = (recording.elapsed(sample / SAMPLE_RATE) for sample in span)
            yield recording if span == [0, row.samples] else segment_of(recording, start, end)


def _speech_in(piece_seconds: float, row: Row) -> Spans | Reject:
    """This runs in a worker."""
    if row.utterance.problem:
        return Reject(row.utterance.problem)
    spans = []
    stretches = stretches_of(row.samples)
    for skipped, samples in stretches:
        audio = read_or_reject(row.utterance, samples, skipped)
        if isinstance(audio, Reject) and len(stretches) == 1:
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


def transcribe_segments(
    transcriber: Transcriber, store: JournalStore[Heard], group: ProcessGroup
) -> None:
    """On every rank."""

    def transcribe(todo: np.ndarray) -> Generator[tuple[int, Heard | Reject], None, None]:
        for row, words in transcriber.corpus(store.rows.index, todo):
            if isinstance(words, Reject):
                yield row, words
            else:
                yield row, (text_of(words[0]), confidence_of(words[0]) or 0)

    group.watchdog.begin("the transcription of the unlabelled audio")
    run_shared_pass(Work(transcribe, "transcribing"), store, group)


def trusted_segments(
    store: JournalStore[Heard],
    min_confidence: float,
    held_out: Iterable[str],
    normalise: Normaliser,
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
    store.read()
    for row, result in store.results():
        if isinstance(result, Reject):
            continue
        text, confidence = result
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
