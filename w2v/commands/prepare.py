"""`w2v prepare`: convert a corpus to FLAC shards."""

from pathlib import Path

from w2v.inference.passes import files_read
from w2v.inference.prepare import PrepareConfig, prepare
from w2v.utils.outputs import guard

Config = PrepareConfig


def run(config: Config) -> Path:
    with guard(config.output(), files_read(config)):
        return prepare(config)
