"""One pass over a corpus."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from w2v.checkpoints.files import checkpoint_files
from w2v.data.scan import scan
from w2v.data.sources import list_files
from w2v.utils.log import muted
from w2v.utils.settings import paths_of


def files_read(config: Any) -> Iterator[str | Path]:
    yield from (Path(name).expanduser() for name in paths_of(config, "input"))
    for name in paths_of(config, "checkpoint"):
        yield from checkpoint_files(name)
    with muted():
        listed = [str(f) for name in paths_of(config, "corpus") for f in list_files(name, config)]
    yield from listed
    with muted():
        index = scan(config.data, config, in_order=True)
    yield from (utterance.path for utterance in index)
