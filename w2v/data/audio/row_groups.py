"""Audio in compressed Parquet, where reading one row costs its whole row group."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from w2v.data.audio.recording import corrupt
from w2v.data.utterance import Member
from w2v.errors import import_extra
from w2v.utils.process import heartbeat

LANES = 8  # row groups that training reads from at a time; each lane holds one in memory
_ROWS_AT_ONCE = 64  # so that a group is not held twice, by Arrow and as bytes

_lanes: dict[int, tuple[tuple[str, int], list[bytes | None]]] = {}


def read_row(file: BinaryIO, stamp: str, member: Member) -> bytes:
    key = (stamp, member.group)
    if member.lane not in _lanes or _lanes[member.lane][0] != key:
        _lanes.pop(member.lane, None)  # before reading, so that a lane never holds two groups
        with parquet_errors():
            _lanes[member.lane] = key, read_group(open_parquet(file), member.group, member.column)
    values = _lanes[member.lane][1]
    data = values[member.start] if member.start < len(values) else None
    if data is None or len(data) != member.size:
        raise corrupt("its shard has changed")
    return data


def open_parquet(file: BinaryIO) -> Any:
    parquet = import_extra("pyarrow.parquet", "parquet")
    return parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)


def read_group(parquet: Any, group: int, column: str) -> list[bytes | None]:
    """Each row's file, from a struct with `bytes`, a binary column or a list of int8."""
    values: list[bytes | None] = []
    for batch in parquet.iter_batches(_ROWS_AT_ONCE, [group], [column], use_threads=False):
        heartbeat()
        array = batch.column(0)
        if str(array.type).startswith("struct"):
            array = array.flatten()[array.type.get_field_index("bytes")]
        if hasattr(array.type, "value_type"):
            values += [row.values.to_numpy().tobytes() if row.is_valid else None for row in array]
        else:
            values += array.to_pylist()
    return values


@contextlib.contextmanager
def parquet_errors() -> Iterator[None]:
    """pyarrow reports damage as an OSError too, but without the system's number."""
    pyarrow = import_extra("pyarrow", "parquet")
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        raise corrupt(f"Parquet cannot be read ({' '.join(str(error).split())[:200]})") from error


def forget() -> None:
    _lanes.clear()
