"""NeMo's tarred sets: tars of audio alone, and a manifest whose rows have a shard_id."""

import os
import re
from collections.abc import Iterable, Iterator

from w2v.data.sources import json_lines
from w2v.data.sources.archives import Archive
from w2v.data.sources.columns import LABEL_NAMES, NEMO_NAMES, ColumnFinder
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.list_file import ListFile
from w2v.data.sources.records import row_of
from w2v.data.utterance import Utterance
from w2v.utils.lines import Line
from w2v.utils.places import Place, as_place, is_file

_SHARD_ID = re.compile(r'(?<!\\)"shard_id"\s*:\s*"?(\d{1,9})')
_NAMES = {field: NEMO_NAMES[field] for field in ("path", *LABEL_NAMES, "start", "duration")}


def tars_of(manifest: ListFile) -> dict[int, Place]:
    """The tars by shard_id. Any other list has none, and nor has a set that was unpacked."""
    first = next(manifest.content(), None)
    if not first or not first.text.lstrip().startswith("{") or not _SHARD_ID.search(first.text):
        return {}
    _, entry = next(json_lines.entries([first]))
    if not isinstance(path := entry.get("audio_filepath"), str) or manifest.roots.has(path):
        return {}
    root = manifest.roots.audio_root
    beside = manifest.path.parent
    for folder in [*([as_place(root)] if root else []), beside, beside.parent]:
        if is_file(folder / f"audio_{_shard_id(first)}.tar"):
            numbers = sorted(set(map(_shard_id, manifest.content())))
            return {number: folder / f"audio_{number}.tar" for number in numbers}
    return {}


def lines_by_shard(manifest: ListFile) -> dict[int, list[Line]]:
    lines: dict[int, list[Line]] = {}
    for line in manifest.content():
        lines.setdefault(_shard_id(line), []).append(line)
    return lines


def read_tarred(archive: Archive, lines: Iterable[Line]) -> Iterator[Utterance]:
    """Each line is read as in a plain manifest, and its path is then looked up in the tar."""
    shard = archive.shard
    by_name = {item.member.name: item for item in archive.audio()}
    # With force_codec, the manifest keeps the old extension.
    by_stem = {os.path.splitext(name)[0]: item for name, item in by_name.items()}
    finder = ColumnFinder(
        SourceConfig(columns=shard.config.columns, time_unit="s"), shard.notes.append
    )
    for line, entry in json_lines.entries(lines):
        if entry.get("_skipme"):
            continue
        record = json_lines.as_record(line, entry)
        columns = finder.columns(record.names, record.cells, _NAMES)
        row = row_of(record, columns, columns.fields(record.cells))
        if not isinstance(row, Utterance):
            raise line.error("the times of a tarred set must be seconds")
        stem = os.path.splitext(row.path)[0]
        first_stem = re.sub(r"-sub\d+$", "", stem)  # NeMo names a recording's further rows so
        item = by_name.get(row.path) or by_stem.get(stem) or by_stem.get(first_stem)
        yield archive.locate(row._replace(path=shard.file.path), row.path, item)


def _shard_id(line: Line) -> int:
    if not (match := _SHARD_ID.search(line.text)):
        raise line.error("a row of a tarred set needs a shard_id")
    return int(match[1])
