"""`w2v align`: the times of a known transcript's words, in a file's format."""

import functools
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from w2v.data.index import CorpusIndex
from w2v.data.rejects import check_enough_done
from w2v.data.scan import scan
from w2v.data.selection import commonest_reason
from w2v.data.utterance import Reject, Utterance
from w2v.decoding.spelling import ChainSpeller, CtcSpeller, Speller
from w2v.errors import W2VError, require
from w2v.inference.alignments import check_ctm_ids, ctm_id
from w2v.inference.scoring import Scorer, ScoringConfig, open_scorer
from w2v.inference.timed_text import (
    GUESSED,
    NOT_HEARD,
    NOT_WRITTEN,
    PER_RECORDING,
    RecordingFiles,
    Timed,
    cut_at_pauses,
    text_of,
)
from w2v.inference.word_times import time_words, written_words
from w2v.tasks.asr.ctc import CtcTask
from w2v.tasks.asr.finetuning import SearchOptions, task_of
from w2v.tasks.asr.lfmmi import LfmmiTask
from w2v.text.normalise import Normaliser
from w2v.utils.files import as_tsv, json_line, write_text
from w2v.utils.lines import read_lines
from w2v.utils.log import bar, counted, duration, print_result
from w2v.utils.outputs import Output
from w2v.utils.places import is_url
from w2v.utils.settings import (
    CHECKPOINT_HELP,
    SAMPLE_RATE,
    check_choice,
    check_range,
    free_setting,
    setting,
)

logger = logging.getLogger(__name__)

_EXTENSIONS = {"ctm": [".ctm"], "jsonl": [".jsonl", ".ndjson"], "tsv": [".tsv"]}
_EXTENSIONS |= {name: [extension.lower()] for name, (_, extension) in PER_RECORDING.items()}
_SEGMENT_PAUSE_SECONDS = 2.0  # one this long always ends a segment
_SEGMENT_MARGIN_SECONDS = 0.2
_FEWEST_WORDS = 3  # between two disagreements; fewer may have matched by chance
_DOUBTFUL_SHARE = 0.3  # of the words
_SHOWN = 5


@dataclass
class AlignConfig(ScoringConfig):
    checkpoint: str | None = setting(
        None, f"a recogniser: {CHECKPOINT_HELP}", common=True, role="checkpoint"
    )
    data: Any = setting(
        None, "a list with transcripts, or one recording and text=", common=True, role="corpus"
    )
    text: str | None = setting(
        None, "a plain text file: the one recording's words", common=True, role="input"
    )
    out: str | None = setting(
        None,
        "a file, or a folder for a file a recording; null: the terminal",
        common=True,
        role="output",
    )
    format: str | None = setting(
        None, f"{', '.join(_EXTENSIONS)}; null: by the extension of out, or ctm", common=True
    )
    lexicon: str | None = setting(
        None, "spellings of more words, in the recogniser's units", role="input"
    )
    segment_seconds: float = setting(15.0, "tsv: the longest segment")
    min_confidence: float = setting(0.0, "tsv: leave out segments whose words' mean is lower")
    max_rejected_share: float = free_setting(
        0.9, "the command fails if more utterances are rejected"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.checkpoint and self.data,
            "Say what to do: w2v align checkpoint=RUN data=AUDIO text=TRANSCRIPT out=FILE.",
        )
        extension = Path(self.out or "").suffix.lower()
        named = [name for name, extensions in _EXTENSIONS.items() if extension in extensions]
        self.format = (self.format or (named[0] if named else "ctm")).lower()
        check_choice("", self, "format", _EXTENSIONS)
        check_range("", self, "segment_seconds", at_least=1, below=1e6)
        check_range("", self, "min_confidence", at_least=0, below=1)
        check_range("", self, "max_rejected_share", at_least=0)

    @property
    def out_path(self) -> Path | None:
        return Path(self.out).expanduser() if self.out else None

    def output(self) -> Output | None:
        if not self.out_path:
            return None
        if self.format in PER_RECORDING:
            return RecordingFiles(self.out_path, self.format).output()
        advice = "The formats are .ctm, .jsonl, .srt, .vtt, .TextGrid, and .tsv for segments."
        extensions = _EXTENSIONS[str(self.format)]
        return Output(self.out_path, f"format={self.format}", extensions, advice=advice)


class Aligned(NamedTuple):
    utterance: Utterance
    words: list[Timed]
    seconds: float


def align_corpus(config: AlignConfig) -> None:
    index = scan(config.data, config)
    texts = _texts(config, index)
    files = RecordingFiles(config.out_path, str(config.format))
    if config.format in PER_RECORDING:
        files.check(index)
    elif config.format == "ctm":
        check_ctm_ids(index)
    require(
        config.format != "tsv" or not any(utterance.member for utterance in index),
        "A table of segments cannot name recordings inside shards. Unpack them, or use .jsonl.",
    )
    with open_scorer(str(config.checkpoint), config) as scorer:
        found = dict(_align(scorer, _speller(scorer, config), index, texts))
    outcomes = [(utterance, found[utterance]) for utterance in index]
    failed = [(u.where, own.reason) for u, own in outcomes if isinstance(own, Reject)]
    aligned = [own for _, own in outcomes if isinstance(own, Aligned)]
    if not aligned:
        raise W2VError(f"Every utterance was rejected. {commonest_reason(failed)}")

    if config.format in PER_RECORDING:
        logger.info(files.write(aligned))
    else:
        if config.format == "tsv":
            text = _segments(aligned, config)
        else:
            text = "".join(map(_ctm if config.format == "ctm" else _json, aligned))
        write_text(config.out_path, text) if config.out_path else print_result(text)
        logger.info(
            f"Wrote {counted(len(aligned), 'utterance')} to {config.out or 'the terminal'}."
        )
    for where, reason in failed:
        logger.info(f"no times for {where} ({reason})")
    _summarise(aligned)
    check_enough_done(failed, len(index), config.max_rejected_share)


def _texts(config: AlignConfig, index: CorpusIndex) -> dict[Utterance, str]:
    if not config.text:
        texts = {utterance: utterance.text or "" for utterance in index}
        require(
            any(text.strip() for text in texts.values()),
            "data= has no transcripts. Give a list with a text column, or one recording and "
            "text=FILE. Without a transcript, use w2v transcribe.",
        )
        return texts
    require(
        len(index) == 1,
        f"text= is one recording's transcript, and data= has {len(index)}. For several, give a "
        "list with the columns path and text.",
    )
    path = Path(config.text).expanduser()
    lines = [line.text for line in read_lines(path, encoding=config.encoding)]
    require(lines, f"{path} is empty. Give the recording's words in it.")
    require(
        not any(" --> " in line for line in lines[:5]),
        f"{path} holds subtitles, whose numbers and times would be taken for words. Give their "
        "text alone.",
    )
    return {index[0]: "\n".join(lines)}


def _speller(scorer: Scorer, config: AlignConfig) -> Speller:
    vocabulary = scorer.model.vocabulary
    options = SearchOptions(config.lexicon, encoding=config.encoding)
    lexicon = options.read_lexicon(Normaliser.of(vocabulary))
    task = task_of(scorer.model)
    require(issubclass(task, CtcTask | LfmmiTask), "Only a CTC or LF-MMI recogniser can align.")
    return (CtcSpeller if issubclass(task, CtcTask) else ChainSpeller)(vocabulary, lexicon)


def _align(
    scorer: Scorer, speller: Speller, index: CorpusIndex, texts: dict[Utterance, str]
) -> Iterator[tuple[Utterance, Aligned | Reject]]:
    rows = []
    for row, utterance in enumerate(index):  # before any audio goes through the model
        words = written_words(texts[utterance], speller)
        if any(any(word.units) for word in words):
            rows.append(row)
        elif words:
            reason = "the recogniser can spell none of its words. Is it for another script?"
            yield utterance, Reject(f"unknown letters: {reason}")
        else:
            yield utterance, Reject("no transcript: the list gives no words")
    with bar("aligning", "file", len(rows)) as progress:
        for utterance, scored in scorer.corpus(index, np.array(rows, np.int64)):
            progress.update()
            if isinstance(scored, Reject):
                yield utterance, scored
                continue
            seconds_at = functools.partial(scorer.seconds_at, samples=scored.samples)
            words = written_words(texts[utterance], speller)
            timed = time_words(scored.logits, words, speller, seconds_at)
            yield utterance, Aligned(utterance, timed, scored.samples / SAMPLE_RATE)


def _ctm(aligned: Aligned) -> str:
    name = ctm_id(aligned.utterance.id)
    lines = []
    for word in (word for word in aligned.words if word.is_said):
        times = f"{word.start:.3f} {word.end - word.start:.3f}"
        lines.append(f"{name} 1 {times} {''.join(word.text.split())} {word.confidence:.2f}\n")
    return "".join(lines)


def _json(aligned: Aligned) -> str:
    words = []
    extra = []
    for word in aligned.words:
        times = {"start": round(word.start, 3), "end": round(word.end, 3)}
        if word.flag == NOT_WRITTEN:
            extra.append(times)
        else:
            facts = {"confidence": round(word.confidence or 0, 3)}
            words.append(
                {"text": word.text} | times | facts | ({"flag": word.flag} if word.flag else {})
            )
    text = text_of([word for word in aligned.words if word.text])
    return json_line(
        {"id": aligned.utterance.id, "text": text, "words": words, "not_written": extra}
    )


def _segments(aligned: list[Aligned], config: AlignConfig) -> str:
    """None crosses a place where the text and the audio disagree."""
    rows: list[dict[str, object]] = []
    confidences = []
    for utterance, words, seconds in aligned:
        for number, (start, end, run) in enumerate(_cut(words, seconds, config.segment_seconds), 1):
            confidence = float(np.mean([word.confidence or 0 for word in run]))
            confidences.append(confidence)
            if confidence < config.min_confidence or end - start > config.segment_seconds:
                continue
            rows.append(
                {
                    "id": f"{utterance.id}-{number:04}",
                    "path": utterance.path
                    if is_url(utterance.path)
                    else os.path.abspath(utterance.path),
                    "start": f"{utterance.offset + start:.3f}",
                    "end": f"{utterance.offset + end:.3f}",
                    "channel": utterance.channel,
                    "speaker": utterance.speaker,
                    "confidence": f"{confidence:.3f}",
                    "text": text_of(run),
                }
            )
    require(confidences, "None of the text was heard. Check that it belongs to this audio.")
    spread = f"Their confidences run from {min(confidences):.2f} to {max(confidences):.2f}."
    require(rows, f"No segment is left. {spread} Lower min_confidence, or raise segment_seconds.")
    kept = sum(float(str(row["end"])) - float(str(row["start"])) for row in rows)
    logger.info(
        f"Cut {duration(kept)} into {counted(len(rows), 'segment')}. "
        f"{len(confidences) - len(rows)} more are left out, by min_confidence or segment_seconds. "
        + spread
    )
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    cells = (["" if row[name] is None else row[name] for name in columns] for row in rows)
    return as_tsv([columns, *cells])


def _cut(
    words: list[Timed], seconds: float, longest: float
) -> Iterator[tuple[float, float, Sequence[Timed]]]:
    """With a margin of the pause on each side."""
    heard = [word for word in words if word.flag != NOT_HEARD]
    earliest = {id(b): (a.end + b.start) / 2 for a, b in itertools.pairwise(heard)}
    latest = {id(a): (a.end + b.start) / 2 for a, b in itertools.pairwise(heard)}

    def fits(run: Sequence[Timed]) -> bool:
        return run[-1].end - run[0].start <= longest - 2 * _SEGMENT_MARGIN_SECONDS

    for is_said, own in itertools.groupby(words, lambda word: word.is_said):
        if not is_said or len(stretch := list(own)) < min(_FEWEST_WORDS, len(words)):
            continue
        for run in cut_at_pauses(stretch, fits, _SEGMENT_PAUSE_SECONDS):
            start = max(run[0].start - _SEGMENT_MARGIN_SECONDS, earliest.get(id(run[0]), 0))
            end = min(run[-1].end + _SEGMENT_MARGIN_SECONDS, latest.get(id(run[-1]), seconds))
            yield start, end, run


def _summarise(aligned: list[Aligned]) -> None:
    """What a format has no place for is still told."""
    words = [word for own in aligned for word in own.words if word.text]
    said = [word.confidence or 0 for word in words if word.is_said]
    logger.info(
        f"{len(said)} of {counted(len(words), 'word')} have times, with a mean confidence of "
        f"{sum(said) / max(1, len(said)):.2f}."
    )
    meanings = {
        NOT_HEARD: "text that the audio lacks",
        NOT_WRITTEN: "speech that the text lacks",
        GUESSED: "words that the recogniser cannot spell, timed by their neighbours",
    }
    for flag, meaning in meanings.items():
        places = [
            (own.utterance.id, list(run))
            for own in aligned
            for found, run in itertools.groupby(own.words, lambda word: word.flag)
            if found == flag
        ]
        if places:
            logger.info(f"{flag} ({meaning}): {counted(len(places), 'place')}")
        for name, run in places[:_SHOWN]:
            text = text_of(run)
            text = text if len(text) <= 60 else f"{text[:60]}... ({len(run)} words)"
            what = f": {text}" if text else f", for {run[-1].end - run[0].start:.1f} s"
            logger.info(f"  {name} at {run[0].start:.1f} s{what}")
        if len(places) > _SHOWN:
            logger.info("  ... (format=jsonl has them all)")
    if len(said) < (1 - _DOUBTFUL_SHARE) * len(words):
        logger.warning(
            "Much of the text was not heard. Check that it belongs to this audio, in this order, "
            "and that the recogniser knows its language."
        )
