"""w2v's own checkpoints, and the folder of them that a run keeps."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from w2v.errors import W2VError
from w2v.utils.stored import DamagedFile, read_stored, write_stored

logger = logging.getLogger(__name__)

FORMAT, VERSION = "w2v checkpoint", 1
LAST, BEST = "last.pt", "best.pt"


def write_checkpoint(file: IO[bytes], contents: dict[str, Any]) -> None:
    write_stored(file, FORMAT, VERSION, contents)


def read_checkpoint(path: Path) -> dict[str, Any]:
    return read_stored(path, FORMAT, VERSION)


def numbered_name(update: int) -> str:
    return f"update_{update:08d}.pt"


def numbered(folder: Path) -> list[Path]:
    """Newest first."""
    found = (path for path in folder.glob("update_*.pt") if re.fullmatch(r"update_\d+", path.stem))
    return sorted(found, key=lambda path: int(path.stem.removeprefix("update_")), reverse=True)


def newest_whole(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The latest checkpoint that is not damaged. None if the folder has never had one."""
    damage = None
    for path in _candidates(folder):
        try:
            return path, read_checkpoint(path)
        except DamagedFile as error:
            logger.info(f"{path} is damaged, so the checkpoint before it is used.")
            damage = damage or error
    if damage:
        raise W2VError(f"No checkpoint in {folder} is whole. {damage}")
    return None


def _candidates(folder: Path) -> Iterator[Path]:
    yield from numbered(folder)
    yield from (folder / name for name in (LAST, BEST) if (folder / name).is_file())
