"""The one disk cache, for whatever is slow to work out and can be worked out again.

Losing it costs only time: an entry that is damaged counts as absent, and a cache that cannot be
written stops nothing.
"""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from w2v.errors import W2VError
from w2v.utils.files import atomic_path

logger = logging.getLogger(__name__)

Value = TypeVar("Value")


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("W2V_CACHE") or Path(base, "w2v"))


def digest_of(value: object) -> str:
    """A short name for plain values, which is the same in every process."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).hexdigest()


class CacheEntry:
    """One file in the cache.

    `subject` says what the entry is about, such as a path with some settings. `state` is what must
    not have changed since, such as that file's stamp. Storing a new state deletes the older ones.
    Rename the `kind` whenever the format of its files changes.
    """

    def __init__(
        self, kind: str, subject: object, state: object = None, subfolders: int = 256
    ) -> None:
        self._subject = digest_of(subject)
        subfolder = str(int(self._subject, 16) % subfolders)
        self.path = cache_folder() / kind / subfolder / f"{self._subject}-{digest_of(state)}"

    def load(self, read: Callable[[Path], Value]) -> Value | None:
        """What `read` makes of the file, or None if it is absent or `read` fails on it."""
        try:
            return read(self.path) if self.path.is_file() else None
        except Exception:  # damage can surface as nearly any type
            return None

    def store(self, write: Callable[[Path], object], durable: bool = False) -> bool:
        """Have `write` fill the path that it is given. False if the cache cannot be written."""
        try:
            with atomic_path(self.path, durable) as scratch:
                write(scratch)
        except W2VError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            _report_unwritable(cache_folder())
            return False
        for older in self.path.parent.glob(f"{self._subject}-*"):
            if older != self.path:
                with contextlib.suppress(OSError):
                    older.unlink()
        return True

    @contextlib.contextmanager
    def file(
        self, write: Callable[[Path], object], check: Callable[[Path], object] = os.stat
    ) -> Iterator[Path]:
        """The entry's path, for a library that opens the file itself.

        The file is written first if it is absent, or if `check` raises or gives None. It is a
        temporary file where the cache cannot be written.
        """
        if self.load(check) is not None or self.store(write, durable=True):
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="w2v-") as folder:
            with atomic_path(Path(folder, "entry"), durable=False) as scratch:
                write(scratch)
            yield Path(folder, "entry")


@functools.cache
def _report_unwritable(folder: Path) -> None:
    logger.warning(
        f"Cannot write in {folder}, so some work is done again at each launch. Set W2V_CACHE to a "
        "folder that you can write to."
    )
