"""Lhotse Shar: a file of cuts, and a tar with each cut's audio, which is already cut."""

from collections import defaultdict, deque
from collections.abc import Iterable

from w2v.data.source import SourceConfig
from w2v.data.sources import json_lines, lhotse
from w2v.data.sources.shards.archives import Archive, Entry
from w2v.data.sources.shards.webdataset import Described
from w2v.data.utterance import Utterance
from w2v.utils.lines import Line


def read_rows(
    archive: Archive, lines: Iterable[Line], config: SourceConfig, rows: list[Described]
) -> list[str]:
    """Adds to `rows`. Members are found by id and not by position, which damage would shift."""
    audio: dict[str, deque[Entry]] = defaultdict(deque)
    for entry in archive.entries:
        if entry.is_audio:
            audio[entry.member.name.rpartition(".")[0]].append(entry)
    for line, cut in json_lines.parsed(iter(lines)):
        try:
            row = Utterance(str(cut["id"]), archive.shard.path)
            row = lhotse.supervised(row, cut.get("supervisions") or [])
        except json_lines.MALFORMED as error:
            raise line.error(f"this is no whole cut ({type(error).__name__}: {error})") from error
        found = audio[row.id].popleft() if audio[row.id] else None
        rows.append((archive.locate(row, row.id, found), found))
    return []
