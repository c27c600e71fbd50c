"""NeMo's tarred sets: tars of audio alone, and a manifest whose rows have a shard_id."""

import functools
import os
import re
from collections.abc import Iterable

from w2v.data.source import SourceConfig
from w2v.data.sources import columns, json_lines
from w2v.data.sources.list_file import ListFile
from w2v.data.sources.shards import NEMO, Shard
from w2v.data.sources.shards.archives import Archive
from w2v.data.sources.shards.labels import Labels
from w2v.data.sources.shards.webdataset import Described
from w2v.data.utterance import Utterance
from w2v.utils.lines import Line, id_from_path
from w2v.utils.places import Place, as_place, is_file

_SHARD_ID = re.compile(r'(?<!\\)"shard_id"\s*:\s*"?(\d{1,9})')
_OWN_KEYS = ("audio_filepath", "shard_id", "offset", "duration", "_skipme")


def shards_of(manifest: ListFile) -> list[Shard]:
    """None unless its first row is in a tar. One whose audio was unpacked is a plain manifest."""
    first = next(manifest.content(), None)
    if not first or not first.text.lstrip().startswith("{") or _number(first) is None:
        return []
    _, entry = next(json_lines.entries(manifest))
    if not isinstance(path := entry.get("audio_filepath"), str) or manifest.roots.has(path):
        return []
    root = manifest.roots.audio_root
    own = manifest.path.parent
    folders = [*([as_place(root)] if root else []), own, own.parent]
    folder = next((f for f in folders if is_file(f / f"audio_{_number(first)}.tar")), None)
    if not folder:
        return []
    numbers = sorted(set(map(_required_number, manifest.content())))
    return [Shard(folder / f"audio_{n}.tar", NEMO, manifest.path, n) for n in numbers]


@functools.lru_cache(maxsize=1)
def lines_by_shard(manifest: Place, encoding: str | None) -> dict[int, list[Line]]:
    """A manifest of many shards is read once, and held. Clear the cache afterwards."""
    lines: dict[int, list[Line]] = {}
    for line in json_lines.plain_file(manifest, encoding).content():
        lines.setdefault(_required_number(line), []).append(line)
    return lines


def read_rows(
    archive: Archive, lines: Iterable[Line], config: SourceConfig, rows: list[Described]
) -> list[str]:
    """Adds to `rows`, which so keeps those before a damaged line. Returns notes for the log."""
    audio = [entry for entry in archive.entries if entry.is_audio]
    by_name = {entry.member.name: entry for entry in audio}
    # With force_codec, the manifest keeps the old extension.
    by_stem = {os.path.splitext(entry.member.name)[0]: entry for entry in audio}
    labels = Labels(config.columns, columns.NEMO_NAMES)
    for line, values in json_lines.parsed(iter(lines)):
        if values.get("_skipme"):
            continue
        if not isinstance(name := values.get("audio_filepath"), str):
            raise line.error("a row of a tarred set needs an audio_filepath")
        stem = os.path.splitext(name)[0]
        shared = re.sub(r"-sub\d+$", "", stem)  # a further row of one recording
        entry = by_name.get(name) or by_stem.get(stem) or by_stem.get(shared)
        offset = 0.0
        duration = None
        if values.get("offset") not in (None, ""):
            offset = line.seconds(values["offset"], "the offset")
            duration = line.seconds(values.get("duration") or 0, "the duration") or None
        row = Utterance(
            id_from_path(name, offset or None), archive.shard.path, None, offset, duration
        )
        rows.append((archive.locate(labels.added_to(row, values), name, entry), entry))
    return labels.notes(_OWN_KEYS)


def _number(line: Line) -> int | None:
    found = _SHARD_ID.search(line.text)
    return int(found[1]) if found else None


def _required_number(line: Line) -> int:
    if (number := _number(line)) is None:
        raise line.error("a row of a tarred set needs a shard_id")
    return number
