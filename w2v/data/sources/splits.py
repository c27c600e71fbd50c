"""Telling a corpus's training, validation and test splits by the names of its folders or shards."""

import os
import re
from collections.abc import Collection

TRAIN, VALID, TEST = SPLITS = ("train", "valid", "test")
_NAME = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<valid>dev(?:el(?:opment)?)?|val(?:id(?:ation)?)?)"
    r"|(?P<test>test(?:ing)?|eval(?:uation)?))(?:set)?(?![a-z])"
)


def splits_of(paths: Collection[str]) -> dict[str, str]:
    """Each path's split, or nothing for a corpus without splits.

    The first name counts, below the folder that all the paths share. A path with none is for
    training. One name alone may be chance, as in `hearing-test`, unless it is all of a name.
    """
    shared = os.path.commonprefix(list(paths)).rpartition("/")[0]  # noqa: RUF071 (some are URLs)
    inner = {path: path.removeprefix(shared).lower() for path in paths}
    named = {path: str(match.lastgroup) for path in paths if (match := _NAME.search(inner[path]))}
    splits = dict.fromkeys(paths, TRAIN) | named
    has_whole_name = any(_NAME.fullmatch(part) for path in named for part in inner[path].split("/"))
    names = set((splits if has_whole_name else named).values())
    return splits if len(names) > 1 else {}


def subfolder_of(utterance_id: str) -> str | None:
    """The folder that may name its class: the first, unless that is a split with others in it."""
    folders = utterance_id.split("/")[:-1]
    if len(folders) > 1 and _NAME.fullmatch(folders[0].lower()):
        return folders[1]
    return folders[0] if folders else None


def folder_of(utterance_id: str) -> str:
    """With its last slash, or empty for an id that has none."""
    return utterance_id[: utterance_id.rfind("/") + 1]
