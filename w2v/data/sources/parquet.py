"""Parquet with a column of audio files, as Hugging Face's datasets and Omnilingual ASR write it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from w2v.data.audio.opener import OpenFile
from w2v.data.audio.recording import BadAudio
from w2v.data.audio.row_groups import open_parquet, parquet_errors, read_group
from w2v.data.sources.archives import ShardFile
from w2v.data.sources.columns import LABEL_NAMES, ColumnFinder, typeable
from w2v.data.sources.config import SourceConfig
from w2v.data.utterance import IN_ROW_GROUP, Member, Utterance
from w2v.errors import W2VError, import_extra
from w2v.utils.lines import id_from_path
from w2v.utils.places import as_place
from w2v.utils.process import heartbeat

_PROBE_BYTES = 256  # of a value, by which it is looked for


def read_parquet(shard: ShardFile) -> list[Utterance]:
    file = shard.file
    with parquet_errors():
        parquet = open_parquet(file.as_file())
    schema = parquet.schema_arrow
    column = _audio_column(file.path, schema, shard.config)
    others = tuple(name for name in schema.names if name != column)
    finder = ColumnFinder(shard.config, shard.notes.append)
    wanted = list(finder.columns(others, (), LABEL_NAMES).fields(others).values())
    kind = schema.field(column).type
    has_path = str(kind).startswith("struct") and kind.get_field_index("path") >= 0
    stem = as_place(file.path).stem
    rows: list[Utterance] = []
    file_ids = []
    for group in range(parquet.num_row_groups):
        count = parquet.metadata.row_group(group).num_rows
        described: list[dict[str, Any]] = [{}] * count
        values: list[bytes | None] = [b""] * count
        members = [Member("", row, 0) for row in range(count)]
        problem = None
        try:
            with parquet_errors():
                if names := [*wanted, *([f"{column}.path"] if has_path else [])]:
                    described = parquet.read_row_group(group, names, use_threads=False).to_pylist()
                values = read_group(parquet, group, column)
                members = _members(file, parquet, group, column, values)
        except BadAudio as error:
            problem = str(error)
        for about, data, member in zip(described, values, members, strict=False):
            heartbeat()
            path = (about.get(column) or {}).get("path") or ""
            name = id_from_path(path) or f"{stem}/{len(rows)}"
            file_ids.append(name)
            member = member._replace(name=f"row {len(rows)}{path and f', {path}'}")
            row = Utterance(name, file.path, problem=problem, member=member)
            row = finder.labelled(row, {key: about.get(key) for key in others})
            if data is None and path and not problem:
                row = row._replace(path=path, member=None)
            elif not problem:
                shard.on_audio(member, data or b"")
            rows.append(row)
    # FLEURS numbers its sentences, so all the readers of one sentence share an id.
    if shard.config.columns.id is None and len({row.id for row in rows}) < len(set(file_ids)):
        shard.notes.append(
            "the id column repeats, so ids come from the audio's file names (see columns.id=)"
        )
        return [row._replace(id=name) for row, name in zip(rows, file_ids, strict=True)]
    return rows


def _audio_column(path: str, schema: Any, config: SourceConfig) -> str:
    with_files = [field.name for field in schema if _holds_files(field.type)]
    if config.columns.path is not None:
        chosen = [name for name in with_files if typeable(name) == typeable(config.columns.path)]
    else:
        chosen = [name for name in with_files if name in _marked_as_audio(schema)] or with_files
    if len(chosen) == 1:
        return chosen[0]
    problem = "has no column of audio files' bytes. Save a table of paths as CSV, and give that"
    if decoded := [
        field.name for field in schema if re.search("list<.*(float|double)", str(field.type))
    ]:
        problem = f"has decoded samples in {decoded[0]}, and no audio files. Save them as files"
    if with_files:
        problem = (
            f"has files in {', '.join(with_files)}. Name the audio's column with columns.path="
        )
    raise W2VError(f"{path} {problem}.")


def _holds_files(kind: Any) -> bool:
    types = import_extra("pyarrow.types", "parquet")
    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    if types.is_list(kind) or types.is_large_list(kind):
        return types.is_int8(kind.value_type) or types.is_uint8(kind.value_type)
    return types.is_binary(kind) or types.is_large_binary(kind)


def _marked_as_audio(schema: Any) -> list[str]:
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return [name for name, about in features.items() if "'_type': 'Audio'" in str(about)]
    return []


def _members(
    shard: OpenFile, parquet: Any, group: int, column: str, values: list[bytes | None]
) -> list[Member]:
    """Byte ranges, if the group's files all lie in one piece each, and else rows of the group."""
    about = parquet.metadata.row_group(group)
    for chunk in map(about.column, range(about.num_columns)):
        is_audio = chunk.path_in_schema in (column, f"{column}.bytes")
        if is_audio and chunk.compression == "UNCOMPRESSED":
            first = min(chunk.dictionary_page_offset or shard.size, chunk.data_page_offset)
            pages = shard.read_at(first, min(chunk.total_compressed_size, shard.size))
            starts = list(_starts(pages, values))
            if min(starts, default=0) >= 0:
                pairs = zip(starts, values, strict=True)
                return [Member("", first + start, len(data or b"")) for start, data in pairs]
    sizes = (len(data or b"") for data in values)
    return [Member("", row, size, IN_ROW_GROUP, group, column) for row, size in enumerate(sizes)]


def _starts(pages: bytes, values: list[bytes | None]) -> Iterator[int]:
    """Page headers lie between some values, so each is looked for. -1 if it is not there."""
    position = 0
    for data in (value or b"" for value in values):
        start = pages.find(data[:_PROBE_BYTES], position)
        if not pages.startswith(data, max(0, start)):
            start = pages.find(data)  # a dictionary holds equal files once
        yield start
        position = max(position, start + len(data))
