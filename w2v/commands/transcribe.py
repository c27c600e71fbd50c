"""`w2v transcribe`: turn audio into words."""

from contextlib import nullcontext

from w2v.inference.passes import files_read
from w2v.inference.transcript_files import TranscribeConfig, transcribe_corpus
from w2v.utils.log import results_on_stdout
from w2v.utils.outputs import guard

Config = TranscribeConfig


def run(config: Config) -> None:
    output = config.output()
    guarded = guard(output, files_read(config)) if output else nullcontext()
    with guarded, results_on_stdout(alone=not config.out and config.format != "text"):
        transcribe_corpus(config)
