"""`w2v transcribe`: a corpus's transcripts in a file's format, and their error rates."""

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from w2v.data.index import CorpusIndex
from w2v.data.rejects import check_enough_done
from w2v.data.scan import scan
from w2v.data.selection import commonest_reason
from w2v.data.stores.identity import weights_digest
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.inference.alignments import check_ctm_ids, ctm_id
from w2v.inference.timed_text import RecordingFiles, Timed
from w2v.inference.transcription import DecodingConfig, Transcriber, Transcript, open_transcriber
from w2v.inference.unfinished import Unfinished
from w2v.text.error_rates import Errors
from w2v.text.normalise import NORMALISE_HELP, Normaliser, is_removable, words_of
from w2v.text.transcripts import TranscriptStats
from w2v.utils.files import json_line, tsv_cell, write_text
from w2v.utils.log import bar, counted, print_result
from w2v.utils.outputs import Output
from w2v.utils.places import file_stamp
from w2v.utils.settings import (
    CHECKPOINT_HELP,
    SAMPLE_RATE,
    as_paths,
    check_range,
    free_setting,
    setting,
)

logger = logging.getLogger(__name__)

Results = list[tuple[Utterance, Transcript]]


def _text(transcript: Transcript) -> str:
    name = tsv_cell(transcript.id, quoted_for="\t\r\n")
    return f"{name}\t{transcript.text}\n"


def _json(transcript: Transcript) -> str:
    words = [
        {"text": word.text, "start": round(word.start, 3), "end": round(word.end, 3)}
        for word in transcript.words
    ]
    row = {"id": transcript.id, "text": transcript.text, "words": words}
    problem = {"problem": transcript.problem} if transcript.problem else {}
    return json_line(row | problem)


def _ctm(transcript: Transcript) -> str:
    name = ctm_id(transcript.id)
    return "".join(
        f"{name} 1 {w.start:.3f} {w.end - w.start:.3f} {w.text}\n" for w in transcript.words
    )


_FORMATS: dict[str, Callable[[Transcript], str]] = {"text": _text, "jsonl": _json, "ctm": _ctm}
_EXTENSIONS = {"text": (".txt", ".tsv"), "jsonl": (".jsonl", ".ndjson"), "ctm": (".ctm",)}
_EXTENSIONS |= {"srt": (".srt",), "vtt": (".vtt",)}
# These decide how the work is done and where it goes, but no word.
_NO_SAY = "checkpoint data out format normalise max_rejected_share workers batch_seconds"


@dataclass
class TranscribeConfig(DecodingConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True, role="checkpoint")
    data: Any = setting(
        None, "a folder, an audio file, a list, or [several]", common=True, role="corpus"
    )
    out: str | None = setting(
        None,
        "a file, or a folder for several subtitles; null: the terminal",
        common=True,
        role="output",
    )
    format: str | None = setting(
        None, "text, jsonl, ctm, srt or vtt; null: by the extension of out", common=True
    )
    normalise: Any = setting(None, f"for scoring, {NORMALISE_HELP}; null: as in training")
    max_rejected_share: float = free_setting(
        0.9, "the command fails if more utterances are rejected"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        Normaliser.from_setting(self.normalise)
        require(
            self.checkpoint and self.data,
            "Say what to do: w2v transcribe checkpoint=RUN data=AUDIO.",
        )
        check_range("", self, "max_rejected_share", at_least=0)
        extension = Path(self.out or "").suffix.lower()
        named = [name for name, extensions in _EXTENSIONS.items() if extension in extensions]
        self.format = self.format or (named[0] if named else "text")
        require(
            self.format in _EXTENSIONS,
            f"format={self.format} is unknown. Choose from: {', '.join(_EXTENSIONS)}.",
        )

    def subtitles(self) -> RecordingFiles | None:
        out = Path(self.out).expanduser() if self.out else None
        return None if self.format in _FORMATS else RecordingFiles(out, str(self.format))

    def output(self) -> Output | None:
        if not self.out:
            return None
        if subtitles := self.subtitles():
            return subtitles.output()
        advice = "The formats are text (.txt, .tsv), and with times .jsonl, .ctm, .srt and .vtt."
        out = Path(self.out).expanduser()
        extensions = [*_EXTENSIONS[str(self.format)]]
        if self.format == "jsonl":
            extensions.append(".json")  # as NeMo names JSON lines; alone, it chooses no format
        return Output(out, f"format={self.format}", extensions, advice=advice)


def transcribe_corpus(config: TranscribeConfig) -> None:
    out = Path(config.out).expanduser() if config.out else None
    data = as_paths(config.data) or []
    with open_transcriber(str(config.checkpoint), config) as transcriber:
        index = scan(data, config)
        scored = any(words_of(utterance.text) for utterance in index)
        require(
            scored or len(transcriber.settings) == 1,
            "A sweep needs transcripts to score against. Give a list with text as data=.",
        )
        normalise = _scoring(config.normalise, transcriber.normalise, index)
        _warn_of_shared_ids(index)
        if config.format == "ctm":
            check_ctm_ids(index)
        subtitles = config.subtitles()
        if subtitles:
            subtitles.check(index)
        unfinished = Unfinished(out, data, _recipe(transcriber))
        found = _transcribe(transcriber, index, unfinished)
    sweep = [[(u, found[u][n]) for u in index] for n in range(len(transcriber.settings))]
    results = sweep[0] if len(sweep) == 1 else _best(sweep, transcriber.settings, normalise)

    failed = [(utterance.where, t.problem) for utterance, t in results if t.problem]
    if len(failed) == len(results):
        raise W2VError(f"Every utterance was rejected. {commonest_reason(failed)}")
    if subtitles:
        timed = (
            (utterance, [Timed(*word) for word in transcript.words], int(samples) / SAMPLE_RATE)
            for (utterance, transcript), samples in zip(results, index.samples, strict=True)
            if not transcript.problem
        )
        logger.info(subtitles.write(timed))
    else:
        text = "".join(_FORMATS[str(config.format)](transcript) for _, transcript in results)
        if out:
            write_text(out, text)
            without = f", {len(failed)} of them rejected and without words" if failed else ""
            logger.info(f"Wrote {counted(len(results), 'utterance')} to {out}{without}.")
        else:
            print_result(text)
    unfinished.discard()
    for where, reason in failed:
        logger.info(f"no words for {where} ({reason})")
    if scored:
        words, characters = _errors(results, normalise)
        if unscored := sum(utterance.text is None for utterance, _ in results):
            logger.info(f"Not scored, for lack of a reference: {counted(unscored, 'utterance')}.")
        logger.info(f"CER {characters}\nWER {words}")
    check_enough_done(failed, len(results), config.max_rejected_share)


def _transcribe(
    transcriber: Transcriber, index: CorpusIndex, unfinished: Unfinished
) -> dict[Utterance, list[Transcript]]:
    found = {utterance: earlier for utterance in index if (earlier := unfinished.find(utterance))}
    if found:
        logger.info(
            f"Going on after {counted(len(found), 'utterance')} that an earlier job finished."
        )
    rows = np.flatnonzero([utterance not in found for utterance in index])
    with bar("transcribing", "file", len(index), len(index) - len(rows)) as progress:
        for utterance, transcripts in transcriber.corpus(index, rows):
            found[utterance] = transcripts
            unfinished.add(utterance, transcripts)
            progress.update()
    return found


def _recipe(transcriber: Transcriber) -> dict[str, Any]:
    """All but the audio that decides a transcript."""
    model = transcriber.model
    config = transcriber.config
    files = [Path(name).expanduser() for name in (config.lexicon, config.lm) if name]
    return {
        "settings": {
            key: value for key, value in asdict(config).items() if key not in _NO_SAY.split()
        },
        "files": [file_stamp(file) for file in files],
        "model": [weights_digest(model.state_dict()), asdict(model.config), model.task_settings],
        "vocabulary": json.dumps(model.vocabulary, default=_plain),
        "version": version("w2v"),
    }


def _plain(array: Any) -> Any:
    return array.tolist()


def _warn_of_shared_ids(index: CorpusIndex) -> None:
    """A list's own ids are checked as it is read. These were made from paths, or span corpora."""
    first: dict[str, Utterance] = {}
    clashes = [u for u in index if first.setdefault(u.id, u).source != u.source]
    if clashes:
        other = first[clashes[0].id]
        logger.warning(
            f"the output cannot tell {counted(len(clashes), 'utterance')} from an earlier one: "
            f"{other.where} and {clashes[0].where} both have the id {other.id!r}. Rename one, or "
            "give a table with an id column."
        )


def _scoring(chosen: Any, remembered: Normaliser, utterances: Iterable[Utterance]) -> Normaliser:
    if chosen is not None:
        return Normaliser.from_setting(chosen)
    characters = {c for utterance in utterances for c in remembered(utterance.text or "")}
    if marks := sorted(filter(is_removable, characters - set(remembered.kept))):
        advice = "punctuation" if remembered.keeps_case else "all"
        logger.warning(
            f"The references have punctuation ({' '.join(marks[:20])}), which is scored as letters "
            f"are. Add normalise={advice} to score without it."
        )
    for doubt in TranscriptStats.of(utterances, remembered).doubts() if characters else []:
        logger.warning(doubt)
    return remembered


def _best(
    sweep: list[Results], settings: list[tuple[float, float]], normalise: Normaliser
) -> Results:
    rates = [_errors(results, normalise)[0].percent for results in sweep]
    for (weight, score), rate in zip(settings, rates, strict=True):
        logger.info(f"lm_weight={weight:g} word_score={score:g}: {rate:.2f}% of words wrong")
    weight, score = settings[best := rates.index(min(rates))]
    logger.info(
        f"The best is lm_weight={weight:g} word_score={score:g}; the results below are with it."
    )
    return sweep[best]


def _errors(results: Results, normalise: Normaliser) -> tuple[Errors, Errors]:
    """Of words and of characters. Audio that could not be read has no words, so all are deleted."""
    words = Errors()
    characters = Errors()
    for utterance, transcript in results:
        if utterance.text is not None:
            reference = normalise.words(utterance.text)
            hypothesis = normalise.words(transcript.text)
            words.add(reference, hypothesis)
            characters.add(" ".join(reference), " ".join(hypothesis))
    return words, characters
