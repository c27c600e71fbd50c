"""`w2v extract`: write a layer's features for a corpus."""

from pathlib import Path

from w2v.inference.extract import ExtractConfig, extract
from w2v.inference.passes import files_read
from w2v.utils.outputs import guard

Config = ExtractConfig


def run(config: Config) -> Path:
    with guard(config.output(), files_read(config)):
        return extract(config)
