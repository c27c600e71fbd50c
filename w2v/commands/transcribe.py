"""`w2v transcribe`: turn audio into words or subtitles, and score them."""

import functools
import logging
from dataclasses import dataclass
from typing import Any

from w2v.checkpoints import open_checkpoint
from w2v.data.index import CorpusIndex
from w2v.errors import require
from w2v.inference.journal_store import recipe_of
from w2v.inference.passes import Work, check_before_work, run_pass, scan_corpus
from w2v.inference.scoring import open_scorer
from w2v.inference.transcript_files import TranscriptFilesConfig, TranscriptStore
from w2v.inference.transcription import DecodingConfig, Transcriber
from w2v.text.error_rates import Scorer
from w2v.text.normalise import NORMALISE_HELP, Normaliser, words_of
from w2v.text.transcripts import TranscriptStats
from w2v.utils.log import counted, results_on_stdout
from w2v.utils.settings import CHECKPOINT_HELP, free_setting, require_given, setting

logger = logging.getLogger(__name__)


@dataclass
class Config(DecodingConfig, TranscriptFilesConfig):
    formats = ("text", "jsonl", "ctm", "segments", "srt", "vtt", "textgrid", "eaf")

    checkpoint: str | None = setting(None, CHECKPOINT_HELP, common=True, role="checkpoint")
    format: str | None = free_setting(
        None, f"{', '.join(formats)}; null: by the extension of out, or text", common=True
    )
    normalise: Any = free_setting(None, f"for scoring, {NORMALISE_HELP}; null: as in training")

    def __post_init__(self) -> None:
        super().__post_init__()
        Normaliser.from_setting(self.normalise)
        require_given(self, "w2v transcribe checkpoint=RUN data=AUDIO")


def run(config: Config) -> None:
    output = config.output()
    checkpoint = open_checkpoint(str(config.checkpoint))
    with results_on_stdout(alone=not output):
        check_before_work(output, config, checkpoint)
        recipe = recipe_of(config, checkpoint)
        with open_scorer(checkpoint, config) as scorer:
            transcriber = Transcriber(scorer, config)
            rows = scan_corpus(config, output)
            normalise = _scoring(config, transcriber, rows.index)
            publish = functools.partial(_publish, transcriber, normalise)
            calibrated = transcriber.is_calibrated
            if not calibrated and config.format not in ("text", "srt", "vtt"):
                logger.info(
                    "The confidences only rank the words: no validation set calibrates them."
                )
            store = TranscriptStore(rows, config, output, recipe, publish, calibrated=calibrated)
            work = Work(
                lambda todo: transcriber.corpus(rows.index, todo),
                doing="transcribing",
                summary=lambda count: f"Transcribed {count}",
            )
            run_pass(work, store, config.share(), config.max_rejected_share)


def _scoring(config: Config, transcriber: Transcriber, index: CorpusIndex) -> Normaliser | None:
    """How the words are compared with the references. None if there are no references."""
    if not any(words_of(utterance.text) for utterance in index):
        require(
            len(transcriber.settings) == 1,
            "A sweep needs transcripts to score against. Give a list with text as data=.",
        )
        return None
    if config.normalise is not None:
        return Normaliser.from_setting(config.normalise)
    TranscriptStats.of(index, transcriber.scoring).check_case()
    return transcriber.scoring


def _publish(
    transcriber: Transcriber, normalise: Normaliser | None, store: TranscriptStore
) -> None:
    if not normalise:
        store.write()
        return
    settings = [f"lm_weight={weight:g} word_score={x:g}" for weight, x in transcriber.settings]
    scorers = [_score(store, choice, normalise) for choice in range(len(settings))]
    rates = [scorer.words.percent for scorer in scorers]
    best = rates.index(min(rates))
    if len(settings) > 1:
        for pair, rate in zip(settings, rates, strict=True):
            logger.info(f"{pair}: {rate:.2f}% of words wrong")
        logger.info(f"The best is {settings[best]}; the results below are with it.")
    store.write(best)
    if unscored := sum(utterance.text is None for utterance in store.rows.index):
        logger.info(f"Not scored, for lack of a reference: {counted(unscored, 'utterance')}.")
    logger.info(f"CER {scorers[best].characters}\nWER {scorers[best].words}")


def _score(store: TranscriptStore, choice: int, normalise: Normaliser) -> Scorer:
    """Audio that could not be read has no words, so its whole reference counts as deleted."""
    scorer = Scorer(normalise)
    for row, transcript in store.transcripts(choice):
        if row.utterance.text is not None:
            scorer.add(row.utterance.text, transcript.text)
    return scorer
