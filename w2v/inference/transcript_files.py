"""`w2v transcribe`: a corpus's transcripts in a file's format, and their error rates."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v.data.scan import scan
from w2v.data.selection import commonest_reason
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.inference.transcription import DecodingConfig, Transcript, open_transcriber
from w2v.text.error_rates import Errors
from w2v.text.normalise import NORMALISE_HELP, Normaliser, is_removable, words_of
from w2v.utils.files import check_writable, one_line, write_text
from w2v.utils.log import bar, counted
from w2v.utils.settings import CHECKPOINT_HELP, as_paths, check_choice, setting

logger = logging.getLogger(__name__)

Results = list[tuple[Utterance, Transcript]]


def _text(transcript: Transcript) -> str:
    return f"{one_line(transcript.id)}\t{transcript.text}\n"


def _json(transcript: Transcript) -> str:
    words = [
        {"text": word.text, "start": round(word.start, 3), "end": round(word.end, 3)}
        for word in transcript.words
    ]
    row = {"id": transcript.id, "text": transcript.text, "words": words}
    problem = {"problem": transcript.problem} if transcript.problem else {}
    return json.dumps(row | problem, ensure_ascii=False) + "\n"


def _ctm(transcript: Transcript) -> str:
    name = re.sub(r"\s", "_", one_line(transcript.id))
    return "".join(
        f"{name} 1 {w.start:.3f} {w.end - w.start:.3f} {w.text}\n" for w in transcript.words
    )


_FORMATS: dict[str, Callable[[Transcript], str]] = {"text": _text, "jsonl": _json, "ctm": _ctm}


@dataclass
class TranscribeConfig(DecodingConfig):
    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True)
    data: Any = setting(None, "a folder, an audio file, a list, or [several]", common=True)
    out: str | None = setting(None, "a file for the transcripts; null: the terminal", common=True)
    format: str | None = setting(
        None, "text, jsonl or ctm; null: by the extension of out", common=True
    )
    normalise: Any = setting(None, f"for scoring, {NORMALISE_HELP}; null: as in training")

    def __post_init__(self) -> None:
        super().__post_init__()
        Normaliser.from_setting(self.normalise)
        require(
            self.checkpoint and self.data,
            "Say what to do: w2v transcribe checkpoint=RUN data=AUDIO.",
        )
        extension = Path(self.out or "").suffix[1:].lower()
        self.format = self.format or (extension if extension in _FORMATS else "text")
        check_choice("", self, "format", _FORMATS)


def transcribe_corpus(config: TranscribeConfig) -> None:
    out = Path(config.out).expanduser() if config.out else None
    if out:
        inputs = [*(as_paths(config.data) or []), config.checkpoint, config.lexicon, config.lm]
        check_writable(out, inputs)
    with open_transcriber(str(config.checkpoint), config) as transcriber:
        index = scan(as_paths(config.data) or [], config)
        scored = any(words_of(utterance.text) for utterance in index)
        require(
            scored or len(transcriber.settings) == 1,
            "A sweep needs transcripts to score against. Give a list with text as data=.",
        )
        normalise = _scoring(config.normalise, transcriber.normalise, index)
        found = {}
        with bar("transcribing", "file", len(index)) as progress:
            for utterance, transcripts in transcriber.corpus(index):
                found[utterance] = transcripts
                progress.update()
    sweep = [[(u, found[u][n]) for u in index] for n in range(len(transcriber.settings))]
    results = sweep[0] if len(sweep) == 1 else _best(sweep, transcriber.settings, normalise)

    failed = [(utterance.where, t.problem) for utterance, t in results if t.problem]
    if len(failed) == len(results):
        raise W2VError(f"Every utterance was rejected. {commonest_reason(iter(failed))}")
    text = "".join(_FORMATS[str(config.format)](transcript) for _, transcript in results)
    if out:
        write_text(out, text)
    logger.info(
        f"Wrote {counted(len(results), 'utterance')} to {out}." if out else text.removesuffix("\n")
    )
    for where, reason in failed:
        logger.info(f"no words for {where} ({reason})")
    if scored:
        words, characters = _errors(results, normalise)
        if unscored := sum(utterance.text is None for utterance, _ in results):
            logger.info(f"Not scored, for lack of a reference: {counted(unscored, 'utterance')}.")
        logger.info(f"CER {characters}\nWER {words}")


def _scoring(chosen: Any, remembered: Normaliser, utterances: Iterable[Utterance]) -> Normaliser:
    if chosen is not None:
        return Normaliser.from_setting(chosen)
    characters = {c for utterance in utterances for c in remembered(utterance.text or "")}
    if marks := sorted(filter(is_removable, characters - set(remembered.kept))):
        logger.warning(
            f"The references have punctuation ({' '.join(marks[:20])}), which is scored as letters "
            "are. Add normalise=all to score without it."
        )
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
