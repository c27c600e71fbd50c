"""`w2v align`: give a known transcript's words their times, or cut it into segments."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from w2v.checkpoints import open_checkpoint
from w2v.data.index import CorpusIndex
from w2v.data.sources.annotations import READERS
from w2v.decoding.search import SearchOptions
from w2v.errors import require
from w2v.inference.align import Aligner, markup_problem, summarise
from w2v.inference.journal_store import recipe_of
from w2v.inference.passes import Work, check_before_work, run_pass, scan_corpus
from w2v.inference.scoring import RecognitionConfig, open_scorer
from w2v.inference.transcript_files import TranscriptFilesConfig, TranscriptStore
from w2v.utils.lines import read_lines
from w2v.utils.log import results_on_stdout
from w2v.utils.settings import CHECKPOINT_HELP, free_setting, setting


@dataclass
class Config(RecognitionConfig, TranscriptFilesConfig):
    formats = ("ctm", "jsonl", "segments", "tsv", "srt", "vtt", "textgrid", "eaf")

    checkpoint: str | None = setting(
        None, f"a recogniser: {CHECKPOINT_HELP}", common=True, role="checkpoint"
    )
    data: Any = setting(
        None, "a list with transcripts, or one recording and text=", common=True, role="corpus"
    )
    text: str | None = setting(
        None, "a plain text file: the one recording's words", common=True, role="input"
    )
    format: str | None = free_setting(
        None, f"{', '.join(formats)}; null: by the extension of out, or ctm", common=True
    )
    lexicon: str | None = setting(
        None, "spellings of more words, in the recogniser's units", role="input"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.checkpoint and self.data,
            "Say what to do: w2v align checkpoint=RUN data=AUDIO text=TRANSCRIPT out=FILE.",
        )


def run(config: Config) -> None:
    output = config.output()
    checkpoint = open_checkpoint(str(config.checkpoint))
    with results_on_stdout(alone=not output):
        check_before_work(output, config, checkpoint)
        rows = scan_corpus(config, output)
        recipe = recipe_of(config, checkpoint)
        text = _given_text(config, rows.index)
        store = TranscriptStore(rows, config, output, recipe, _publish, is_aligned=True)
        with open_scorer(checkpoint, config) as scorer:
            options = SearchOptions(config.lexicon, encoding=config.encoding)
            aligner = Aligner(scorer, options, text, config.text)
            work = Work(
                lambda todo: aligner.corpus(rows.index, todo),
                doing="aligning",
                summary=lambda count: f"Aligned {count}",
            )
            run_pass(work, store, config.share(), config.max_rejected_share)


def _given_text(config: Config, index: CorpusIndex) -> str | None:
    """The words of `text=`, or None where the corpus has its own."""
    if not config.text:
        require(
            any((utterance.text or "").strip() for utterance in index),
            "data= has no transcripts. Give a list with a text column, or one recording and "
            "text=FILE. Without a transcript, use w2v transcribe.",
        )
        return None
    require(
        len(index) == 1,
        f"text= is one recording's transcript, and data= has {len(index)}. For several, give a "
        "list with the columns path and text.",
    )
    path = Path(config.text).expanduser()
    require(
        path.suffix.lower() not in READERS,
        f"{path} has times and tiers, so it is a corpus. Give it as data=, and leave text= out.",
    )
    lines = [line.text for line in read_lines(path, encoding=config.encoding)]
    require(lines, f"{path} is empty. Give the recording's words in it.")
    text = "\n".join(lines)
    problem = markup_problem(text)
    require(not problem, f"Cannot align {path}: {problem}.")
    return text


def _publish(store: TranscriptStore) -> None:
    store.write(with_rejects=False)
    summarise(transcript for _, transcript in store.transcripts())
