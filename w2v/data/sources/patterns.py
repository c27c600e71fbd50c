"""Globs and brace ranges, on a disk or in an object store."""

import glob
import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from w2v.errors import import_extra, require
from w2v.utils import remote
from w2v.utils.places import absolute, is_url

MOST_FILES = 1_000_000  # a larger range is a typing error, and would fill the memory
# NeMo also spells a range's braces in ways that a shell or a scheduler leaves alone.
_BRACES = re.compile(
    r"(?:\{|_OP_|[(\[<])(\d{1,18})\.\.(\d{1,18})(?:\}|_CL_|[)\]>])|\{([^{},]*,[^{}]*)\}"
)
_WILDCARD = re.compile(r"[*?]|\[[^/]+\](?!:\d)")  # but not an IPv6 host


def is_pattern(source: str) -> bool:
    """A name with wildcards or braces is a pattern, unless a file has that very name."""
    has_marks = _BRACES.search(source) or _WILDCARD.search(source)
    return bool(has_marks) and not os.path.lexists(os.path.expanduser(source))


def fixed_folder(pattern: str) -> str:
    """The folder before the first wildcard or brace, which holds all the pattern's files."""
    marks = filter(None, (_BRACES.search(pattern), _WILDCARD.search(pattern)))
    return pattern[: min(mark.start() for mark in marks)].rpartition("/")[0]


def expand(pattern: str) -> list[str]:
    """A range names its files whether or not they exist, and a glob only those that do."""
    pattern = absolute(pattern) if pattern.startswith("~") else pattern
    matching = _remote if is_url(pattern) else _local
    return list(dict.fromkeys(name for one in _unbraced(pattern) for name in matching(one)))


def _unbraced(pattern: str) -> list[str]:
    choices: list[tuple[Sequence[int | str], int]] = []  # with the width to fill with zeros
    end = 0
    for braces in _BRACES.finditer(pattern):
        first, last, listed = braces.groups()
        choices.append(([pattern[end : braces.start()]], 0))
        if listed:
            choices.append((listed.split(","), 0))
        else:
            require(int(first) <= int(last), f"{braces[0]} in {pattern} is empty. Swap its ends.")
            width = len(first) if first.startswith("0") else 0
            choices.append((range(int(first), int(last) + 1), width))
        end = braces.end()
    require(
        math.prod(len(options) for options, _ in choices) <= MOST_FILES,
        f"{pattern} names over {MOST_FILES:,} files, which is the limit. Narrow it.",
    )
    parts = ([str(option).zfill(width) for option in options] for options, width in choices)
    return ["".join(chosen) + pattern[end:] for chosen in itertools.product(*parts)]


def _local(pattern: str) -> list[str]:
    folder, name = os.path.split(pattern)
    is_literal = os.path.isdir(folder or ".")  # brackets in the folder's name are then no pattern
    if not _WILDCARD.search(name if is_literal else pattern):
        return [os.path.abspath(pattern)]
    pattern = os.path.join(glob.escape(folder), name) if is_literal else pattern
    return list(map(os.path.abspath, sorted(glob.glob(pattern, recursive=True))))


def _remote(pattern: str) -> list[str]:
    if not (wildcard := _WILDCARD.search(pattern)):
        return [pattern]
    folder, _, start = pattern[: wildcard.start()].rpartition("/")
    require(not folder.endswith("/"), f"{pattern} does not name one bucket. Spell it out.")
    objects = remote.files_under(folder, start)
    matches = re.compile(import_extra("fsspec.utils", "http").glob_translate(pattern)).match
    return list(filter(matches, objects))


def corpus_name(source: str) -> str:
    """A short name for the corpus, after which runs and outputs are named."""
    return Path(fixed_folder(source) if is_pattern(source) else source).expanduser().absolute().stem
