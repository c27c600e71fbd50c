"""WebDataset's samples, and any folder of audio that was packed into a tar or a zip."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from w2v.data.sources import folders
from w2v.data.sources.archives import Archive, Item
from w2v.data.sources.columns import LABEL_NAMES, ColumnFinder
from w2v.data.sources.config import SourceConfig
from w2v.data.utterance import Member, Utterance
from w2v.errors import W2VError
from w2v.utils.lines import read_lines
from w2v.utils.places import InMemory

DAMAGED = "damaged metadata"
_USUAL_FIELDS = {"txt": "text", "text": "text", "lab": "text", "cls": "label"}
_KEY = re.compile(r"(.*/)?[^./]*")  # up to the first dot of the file's name


def read_samples(archive: Archive) -> list[Utterance]:
    shard = archive.shard
    path = shard.file.path
    config = shard.config
    tables = folders.Tables(config, remedy="shards")
    finder = ColumnFinder(config, shard.notes.append)
    items = []
    for item in archive.items:
        folder, name = os.path.split(item.member.name)
        if not folders.is_read_table(name):
            items.append(item)
        elif item.problem:
            shard.damage.append(f"{DAMAGED}: {item.member.name} is {item.problem}")
        else:
            tables.read(InMemory(f"{path}/{item.member.name}", item.data), folder and f"{folder}/")

    names = [item.member.name for item in items if item.is_audio]
    stems = {os.path.splitext(name)[0] for name in names}
    videos = folders.redundant_videos(names)
    # Files of one name belong together wherever they lie, unless that name comes twice.
    counts = Counter(item.member.name for item in items)
    anywhere = _by_owner([item for item in items if counts[item.member.name] == 1], stems)

    rows = []
    described = 0
    for sample in _samples(items):
        adjacent = _by_owner(sample, stems)
        for audio in (item for item in sample if item.is_audio and item.member.name not in videos):
            name = audio.member.name
            stem = os.path.splitext(name)[0]
            beside = anywhere if counts[name] == 1 else adjacent
            # For a.b.flac, a.b.txt wins over a.txt.
            fields = {} if _key(audio) in stems else beside.get(_key(audio), {})
            fields = fields | beside.get(stem, {})
            described += bool(fields)
            row = tables.added_to(Utterance(stem, path, member=audio.member))
            rows.append(audio.as_row(_labelled(row, fields, finder, config)))
    if described > len(rows) / 2:  # these are samples, and not audio beside a README
        keys = {_key(item) for item in items if item.is_audio}
        for key in sorted(anywhere.keys() - keys - stems):
            member = next(iter(anywhere[key].values())).member
            problem = "missing: its sample has no audio"
            rows.append(Utterance(key, path, problem=problem, member=member))
    for row in tables.without_audio():
        member = Member(row.path.removeprefix(f"{path}/"), 0, 0)
        rows.append(row._replace(path=path, member=member))
    if suffixes := sorted(filter(None, archive.other_suffixes))[:50]:
        shown = ", ".join(suffix[:60] for suffix in suffixes)
        shard.notes.append(f"ignoring the members that end in {shown}")
    return rows


def _key(item: Item) -> str:
    return _KEY.match(item.member.name)[0]  # type: ignore[index]


def _samples(items: list[Item]) -> Iterator[list[Item]]:
    """Runs of neighbours with one key, in which no name comes twice."""
    sample: dict[str, Item] = {}
    key = None
    for item in items:
        if _key(item) != key or item.member.name in sample:
            yield list(sample.values())
            sample = {}
            key = _key(item)
        sample[item.member.name] = item
    yield list(sample.values())


def _by_owner(items: list[Item], stems: set[str]) -> dict[str, dict[str, Item]]:
    """Texts by field, under the longest of the audio's `stems` that they extend, or their key."""
    owners: dict[str, dict[str, Item]] = {}
    for item in (item for item in items if not item.is_audio):
        name = item.member.name
        owner = os.path.splitext(name)[0]
        while owner not in stems and len(owner) > len(_key(item)):
            owner = owner.rpartition(".")[0]
        field = name[len(owner) + 1 :].lower()
        if folders.is_audio_name(f"_.{field.partition('.')[0]}"):  # as in a.flac.txt
            field = field.partition(".")[2]
        owners.setdefault(owner, {})[field] = item
    return owners


def _labelled(
    row: Utterance, fields: dict[str, Item], finder: ColumnFinder, config: SourceConfig
) -> Utterance:
    """A sample's own text files win over the keys of its JSON."""
    values: dict[str, Any] = {}
    for field, item in sorted(fields.items(), key=lambda pair: pair[0] != "json"):
        name = item.member.name
        if item.problem:
            return row._replace(problem=f"{DAMAGED}: {name} is {item.problem}")
        try:
            lines = read_lines(InMemory(name, item.data), encoding=config.encoding)
            text = " ".join(line.text.strip() for line in lines)
            if field != "json":
                is_named = any(getattr(config.columns, one) == field for one in LABEL_NAMES)
                values[field if is_named else _USUAL_FIELDS.get(field, field)] = text
            elif isinstance(keys := json.loads(text), dict):
                values = keys
        except W2VError as error:
            return row._replace(problem=f"{DAMAGED}: {error}")
        except (ValueError, RecursionError):
            return row._replace(problem=f"{DAMAGED}: {name} is not valid JSON")
    return finder.labelled(row, values)
