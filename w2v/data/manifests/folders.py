"""Folders of audio, with LibriSpeech's transcripts where they lie beside it."""

import os
from collections.abc import Iterator
from pathlib import Path

from w2v.data.audio.containers import AUDIO_SUFFIXES, unreadable
from w2v.data.utterance import Utterance
from w2v.utils.heartbeat import heartbeat
from w2v.utils.lines import content_lines


def is_audio_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in AUDIO_SUFFIXES


def read_folder(root: Path) -> Iterator[Utterance]:
    """In name order. Hidden files are skipped, and links are followed to each folder once."""
    seen: set[tuple[int, int]] = set()
    linked = [(str(root), "")]
    # Linked folders come last, so a folder with two routes is listed under its real name.
    for folder, prefix in linked:
        yield from _walk(folder, prefix, seen, linked)


def _walk(
    folder: str, prefix: str, seen: set[tuple[int, int]], linked: list[tuple[str, str]]
) -> Iterator[Utterance]:
    heartbeat()
    try:
        status = os.stat(folder)
        if (status.st_dev, status.st_ino) in seen:
            return
        seen.add((status.st_dev, status.st_ino))
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        yield Utterance(prefix, folder, problem=str(unreadable(error)))
        return
    entries = [entry for entry in entries if not entry.name.startswith(".")]
    texts = {
        key: " ".join(words)
        for entry in entries
        if entry.name.endswith(".trans.txt")
        for key, *words in (line.text.split() for line in content_lines(Path(entry.path)))
    }
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", seen, linked)
        elif entry.is_symlink() and os.path.isdir(entry.path):
            linked.append((entry.path, f"{prefix}{entry.name}/"))
        elif is_audio_name(entry.name):
            stem = entry.name.rpartition(".")[0]
            yield Utterance(prefix + stem, entry.path, texts.get(stem))
