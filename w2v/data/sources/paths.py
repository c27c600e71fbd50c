"""Finding the file that a list means."""

import errno
import functools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote_plus, urlencode

from w2v.data.sources.config import SourceConfig
from w2v.data.utterance import Member, Utterance
from w2v.utils.lines import id_from_path
from w2v.utils.places import Place, Refused, absolute, as_place, is_url, join, status_of
from w2v.utils.remote import Status

BYTE_RANGE = re.compile(r"(.+\.(?:zip|tar)):(\d{1,15}):(\d{1,15})", re.I)
_IN_SHARD = re.compile(
    r"(.+)#name=([^&]+)&start=(\d{1,15})&size=(\d{1,15})"
    r"(?:&packing=(deflated|row\+group))?(?:&group=(\d{1,9}))?(?:&column=([^&]+))?"
)


@dataclass(frozen=True)
class Roots:
    audio_root: str | None = None  # where the user says the corpus is now
    folders: tuple[str, ...] = ()  # where relative paths may start, in order
    fetches_urls: bool = False  # any that the list names, and not only those under `audio_root`

    @property
    def may_fetch(self) -> bool:
        return self.fetches_urls or is_url(self.audio_root or "")

    def locate(self, listed: str) -> tuple[str, os.stat_result | Status]:
        """The first place where `listed` exists. Raises OSError, naming the first place tried."""
        failure: OSError | None = None
        for spelling in _spellings(listed):
            for path in self._places(spelling):
                try:
                    return path, self._status(path)
                except OSError as error:
                    failure = failure or error
                except ValueError:  # a NUL, which JSON can hold
                    break
        if not listed.isascii() and not is_url(listed):
            for place in self._places(_portable(listed)):
                if on_disk := _respelt(place):
                    return on_disk, os.stat(on_disk)
        raise failure or FileNotFoundError(2, "no such file", listed)

    def has(self, listed: str) -> bool:
        try:
            self.locate(listed)
        except OSError:
            return False
        return True

    def narrowed(self, listed: Iterable[str]) -> "Roots":
        """These roots with only the first folder that has any of the paths, if there is one.

        A file that a list's own folder lacks must not be replaced by its namesake elsewhere.
        """
        relative = [path for path in dict.fromkeys(listed) if _is_relative(_portable(path))]
        for folder in self.folders if relative else ():
            roots = replace(self, folders=(folder,))
            if any(map(roots.has, relative)):
                return roots
        return self

    def _status(self, path: str) -> os.stat_result | Status:
        if not is_url(path):
            return os.stat(path)
        if not (self.fetches_urls or path.startswith(f"{self.audio_root}/")):
            raise Refused(
                errno.EPERM, "a list on this machine names a URL; give allow_urls=true", path
            )
        return status_of(path)

    def _places(self, path: str) -> Iterator[str]:
        if _is_relative(path):
            yield from (join(folder, path) for folder in self.folders)
            return
        yield path
        if not self.audio_root:
            return
        # The corpus has moved: keep as much of the old path as leads to a folder.
        parts = path.split("/")
        for first in range(1, len(parts)):
            moved = join(self.audio_root, "/".join(parts[first:]).lstrip("/"))
            yield moved
            if os.path.isdir(os.path.dirname(moved)):
                return


def roots_of(path: Place, config: SourceConfig) -> Roots:
    """Where the paths in the list at `path` may lead."""
    audio_root = config.audio_root and str(as_place(config.audio_root))
    folders = filter(None, (audio_root, path.parent, path.parent / "clips", Path.cwd()))
    return Roots(
        audio_root, tuple(dict.fromkeys(map(str, folders))), config.allow_urls or is_url(str(path))
    )


def listed_path(row: Utterance) -> str:
    """How a list names the row's recording from anywhere, also one that lies in a shard."""
    if not row.member:
        return absolute(row.path)
    fields = {key: value for key, value in row.member._asdict().items() if value or key == "start"}
    return f"{absolute(row.path)}#{urlencode(fields, safe='/', errors='surrogateescape')}"


def with_byte_range(row: Utterance, has_id: bool = False) -> Utterance:
    """A list can name a part of a shard, as `listed_path` does or as fairseq's a.zip:start:size."""
    if "#" in row.path and (match := _IN_SHARD.fullmatch(row.path)):
        path, *fields = match.groups("")
        decode = functools.partial(unquote_plus, errors="surrogateescape")
        name, start, size, packing, group, column = map(decode, fields)
        member = Member(name, int(start), int(size), packing, int(group or 0), column)
    elif ":" in row.path and (match := BYTE_RANGE.fullmatch(row.path)):
        path, start, size = match.groups()
        member = Member(f"{start}:{size}", int(start), int(size))
    else:
        return row
    name = row.id if has_id else f"{id_from_path(path)}/{start}"
    return row._replace(id=name, path=path, member=member)


def _is_relative(path: str) -> bool:
    return not os.path.isabs(path) and not is_url(path) and not re.match("[A-Za-z]:/", path)


def _portable(path: str) -> str:
    path = path.replace("\\", "/")
    try:
        return os.path.expanduser(path)
    except ValueError:  # no user can have this name
        return path


def _respelt(path: str) -> str | None:
    """With each part's accents composed as on the disk, where they differ from part to part."""
    on_disk = "/" if path.startswith("/") else ""
    for part in path.split("/"):
        forms = [part, *(unicodedata.normalize(form, part) for form in ("NFC", "NFD"))]
        places = (os.path.join(on_disk, form) for form in dict.fromkeys(forms))
        if not (on_disk := next(filter(os.path.exists, places), "")):
            return None
    return on_disk


def _spellings(path: str) -> Iterator[str]:
    """As listed, then as Windows, macOS or a shell would have meant it."""
    yield path
    portable = _portable(path)
    others = [portable, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]
    if not os.path.splitext(path)[1]:
        # Early Common Voice releases and LJSpeech leave it off.
        others += [portable + ".mp3", portable + ".wav"]
    yield from (other for other in dict.fromkeys(others) if other != path)
