"""Finding the file that a list means."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Roots:
    audio_root: str | None = None  # where the user says the corpus is now
    folders: tuple[str, ...] = ()  # tried next, in order

    def locate(self, listed: str) -> tuple[str, os.stat_result]:
        """The first place where `listed` exists. Raises OSError, naming the first place tried."""
        failure: OSError | None = None
        for spelling in _spellings(listed):
            for path in self._places(spelling):
                try:
                    return path, os.stat(path)
                except OSError as error:
                    failure = failure or error
                except ValueError:  # a NUL, which JSON can hold
                    break
        raise failure or FileNotFoundError(2, "no such file", listed)

    def _places(self, path: str) -> Iterator[str]:
        if not os.path.isabs(path) and not re.match("[A-Za-z]:/", path):
            roots = (self.audio_root, *self.folders) if self.audio_root else self.folders
            yield from (os.path.join(root, path) for root in roots)
            return
        yield path
        if self.audio_root:  # a corpus that moved: keep as much of the old path as fits
            parts = path.split("/")
            yield from (os.path.join(self.audio_root, *parts[i:]) for i in range(1, len(parts)))


def _spellings(path: str) -> Iterator[str]:
    """As listed, then as Windows, macOS or a shell would have meant it."""
    yield path
    portable = os.path.expanduser(path.replace("\\", "/"))
    others = [portable, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]
    if not os.path.splitext(path)[1]:
        others.append(portable + ".mp3")  # early Common Voice releases leave it off
    yield from (other for other in dict.fromkeys(others) if other != path)
