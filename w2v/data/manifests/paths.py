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
        if not listed.isascii():
            for place in self._places(_portable(listed)):
                if found := _respelt(place):
                    return found, os.stat(found)
        raise failure or FileNotFoundError(2, "no such file", listed)

    def has(self, listed: str) -> bool:
        try:
            self.locate(listed)
        except OSError:
            return False
        return True

    def _places(self, path: str) -> Iterator[str]:
        if not os.path.isabs(path) and not re.match("[A-Za-z]:/", path):
            roots = (self.audio_root, *self.folders) if self.audio_root else self.folders
            yield from (os.path.join(root, path) for root in roots)
            return
        yield path
        if self.audio_root:  # a corpus that moved: keep as much of the old path as fits
            parts = path.split("/")
            yield from (os.path.join(self.audio_root, *parts[i:]) for i in range(1, len(parts)))


def archive_problem(path: str) -> str | None:
    """fairseq can name a byte range of a zip, as pack.zip:offset:length."""
    if ".zip:" in path and re.search(r"\.zip:\d+:\d+$", path):
        return "unsupported entry: audio inside a zip archive; unzip it, and give that folder"
    return None


def _portable(path: str) -> str:
    path = path.replace("\\", "/")
    try:
        return os.path.expanduser(path)
    except ValueError:  # no user can have this name
        return path


def _respelt(path: str) -> str | None:
    """With each part's accents composed as on the disk, where they differ from part to part."""
    found = "/" if path.startswith("/") else ""
    for part in path.split("/"):
        forms = [part, *(unicodedata.normalize(form, part) for form in ("NFC", "NFD"))]
        places = (os.path.join(found, form) for form in dict.fromkeys(forms))
        if not (found := next(filter(os.path.exists, places), "")):
            return None
    return found


def _spellings(path: str) -> Iterator[str]:
    """As listed, then as Windows, macOS or a shell would have meant it."""
    yield path
    portable = _portable(path)
    others = [portable, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]
    if not os.path.splitext(path)[1]:
        # Early Common Voice releases and LJSpeech leave it off.
        others += [portable + ".mp3", portable + ".wav"]
    yield from (other for other in dict.fromkeys(others) if other != path)
