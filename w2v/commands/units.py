"""`w2v units`: label each frame by k-means."""

from pathlib import Path

from w2v.inference.passes import files_read
from w2v.inference.units.command import make_units
from w2v.inference.units.config import UnitsConfig
from w2v.utils.outputs import guard

Config = UnitsConfig


def run(config: Config) -> Path:
    with guard(config.output(), files_read(config)):
        return make_units(config)
