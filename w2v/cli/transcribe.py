"""w2v transcribe"""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v.cli.hydra_app import run_simple
from w2v.data.scan import scan
from w2v.data.selection import commonest_reason
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.inference.transcription import DecodingConfig, Transcriber, Transcript
from w2v.text.error_rates import Errors
from w2v.text.normalise import words_of
from w2v.utils.files import check_writable, one_line, write_text
from w2v.utils.log import bar
from w2v.utils.settings import as_paths, check_choice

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
    checkpoint: str | None = None
    data: Any = None
    out: str | None = None  # None: the terminal
    format: str | None = None  # text, jsonl or ctm; None: by the extension of `out`

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.checkpoint and self.data,
            "Say what to do: w2v transcribe checkpoint=RUN data=AUDIO.",
        )
        extension = Path(self.out or "").suffix[1:].lower()
        self.format = self.format or (extension if extension in _FORMATS else "text")
        check_choice("", self, "format", _FORMATS)


def main(arguments: list[str]) -> None:
    run_simple("transcribe", TranscribeConfig, arguments, _job)


def _job(config: TranscribeConfig) -> None:
    out = Path(config.out).expanduser() if config.out else None
    if out:
        inputs = [*(as_paths(config.data) or []), config.checkpoint, config.lexicon, config.lm]
        check_writable(out, inputs)
    transcriber, index = (
        Transcriber(str(config.checkpoint), config),
        scan(config.data, config),
    )
    scored = any(words_of(utterance.text) for utterance in index)
    require(
        scored or len(transcriber.settings) == 1,
        "A sweep needs transcripts to score against. Give a list with text as data=.",
    )
    found = {}
    with bar("transcribing", "file", len(index)) as progress:
        for utterance, transcripts in transcriber.corpus(index):
            found[utterance] = transcripts
            progress.update()
    sweep = [[(u, found[u][n]) for u in index] for n in range(len(transcriber.settings))]
    results = sweep[0] if len(sweep) == 1 else _best(sweep, transcriber.settings)

    failed = [(utterance.where, t.problem) for utterance, t in results if t.problem]
    if len(failed) == len(results):
        raise W2VError(f"Every utterance was rejected. {commonest_reason(iter(failed))}")
    text = "".join(_FORMATS[str(config.format)](transcript) for _, transcript in results)
    if out:
        write_text(out, text)
    logger.info(f"Wrote {len(results)} utterances to {out}." if out else text.removesuffix("\n"))
    for where, reason in failed:
        logger.info(f"no words for {where} ({reason})")
    if scored:
        words, characters = _errors(results)
        if unscored := sum(utterance.text is None for utterance, _ in results):
            logger.info(f"{unscored} utterances have no reference, and are not scored.")
        logger.info(f"CER {characters}\nWER {words}")


def _best(sweep: list[Results], settings: list[tuple[float, float]]) -> Results:
    rates = [_errors(results)[0].percent for results in sweep]
    for (weight, score), rate in zip(settings, rates, strict=True):
        logger.info(f"lm_weight={weight:g} word_score={score:g}: {rate:.2f}% of words wrong")
    weight, score = settings[best := rates.index(min(rates))]
    logger.info(
        f"The best is lm_weight={weight:g} word_score={score:g}; the results below are with it."
    )
    return sweep[best]


def _errors(results: Results) -> tuple[Errors, Errors]:
    """Of words and of characters. Audio that could not be read has no words, so all are deleted."""
    words, characters = Errors(), Errors()
    for utterance, transcript in results:
        if utterance.text is not None:
            reference, hypothesis = words_of(utterance.text), words_of(transcript.text)
            words.add(reference, hypothesis)
            characters.add(" ".join(reference), " ".join(hypothesis))
    return words, characters
