"""`w2v align`: time the words of a known transcript."""

from contextlib import nullcontext

from w2v.inference.align import AlignConfig, align_corpus
from w2v.inference.passes import files_read
from w2v.utils.log import results_on_stdout
from w2v.utils.outputs import guard

Config = AlignConfig


def run(config: Config) -> None:
    output = config.output()
    guarded = guard(output, files_read(config)) if output else nullcontext()
    with guarded, results_on_stdout(alone=not config.out):
        align_corpus(config)
