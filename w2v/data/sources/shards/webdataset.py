"""WebDataset's samples, and any folder of audio that was packed into a tar or a zip."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from w2v.data.source import SourceConfig
from w2v.data.sources import folders
from w2v.data.sources.shards.archives import Archive, Entry
from w2v.data.sources.shards.labels import FIELDS, Labels
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.utils.lines import read_lines
from w2v.utils.places import InMemory

DAMAGED = "damaged metadata"
Described = tuple[Utterance, Entry | None]
_USUAL_FIELDS = {"txt": "text", "text": "text", "lab": "text", "cls": "label"}
_KEY = re.compile(r"(.*/)?[^./]*")  # up to the first dot of the file's name


def named_suffixes(config: SourceConfig) -> list[str]:
    """columns.text=normalized.txt names a member of each sample."""
    names = (getattr(config.columns, field) for field in FIELDS)
    return ["." + str(name).lower().rpartition(".")[2] for name in names if name]


def read_samples(archive: Archive, config: SourceConfig) -> tuple[list[Described], list[str]]:
    """The rows, and notes for the log."""
    path = archive.shard.path
    tables = folders.Tables(config)
    labels = Labels(config.columns)
    entries = []
    for entry in archive.entries:
        folder, name = os.path.split(entry.member.name)
        if folders.is_read_table(name):
            file = InMemory(f"{path}/{entry.member.name}", entry.data)
            tables.read(folders.Table(file, folder and f"{folder}/"))
        else:
            entries.append(entry)

    names = [entry.member.name for entry in entries if entry.is_audio]
    stems = {os.path.splitext(name)[0] for name in names}
    preferred = {os.path.splitext(name)[0] for name in names if not folders.is_fallback_name(name)}
    # Files of one name belong together wherever they lie, unless that name comes twice.
    counts = Counter(entry.member.name for entry in entries)
    anywhere = _by_owner([entry for entry in entries if counts[entry.member.name] == 1], stems)

    rows: list[Described] = []
    described = 0
    for sample in _samples(entries):
        adjacent = _by_owner(sample, stems)
        for audio in (entry for entry in sample if entry.is_audio):
            name = audio.member.name
            stem = os.path.splitext(name)[0]
            if folders.is_fallback_name(name) and stem in preferred:
                continue
            beside = anywhere if counts[name] == 1 else adjacent
            # For a.b.flac, a.b.txt wins over a.txt.
            fields = {} if _key(audio) in stems else beside.get(_key(audio), {})
            fields = fields | beside.get(stem, {})
            described += bool(fields)
            row = tables.added_to(Utterance(stem, path, member=audio.member))
            rows.append((_labelled(row, fields, labels, config), audio))
    if described > len(rows) / 2:  # these are samples, and not audio beside a README
        keys = {_key(entry) for entry in entries if entry.is_audio}
        for key in sorted(anywhere.keys() - keys - stems):
            member = next(iter(anywhere[key].values())).member
            problem = "missing: its sample has no audio"
            rows.append((Utterance(key, path, problem=problem, member=member), None))
    tables.report(InMemory(path))
    labels.seen |= {suffix[1:] for suffix in archive.other_suffixes if suffix}
    return rows, labels.notes()


def _key(entry: Entry) -> str:
    return _KEY.match(entry.member.name)[0]  # type: ignore[index]


def _samples(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Runs of neighbours with one key, in which no name comes twice."""
    sample: dict[str, Entry] = {}
    key = None
    for entry in entries:
        if _key(entry) != key or entry.member.name in sample:
            yield list(sample.values())
            sample = {}
            key = _key(entry)
        sample[entry.member.name] = entry
    yield list(sample.values())


def _by_owner(entries: list[Entry], stems: set[str]) -> dict[str, dict[str, Entry]]:
    """Texts by field, under the longest of the audio's `stems` that they extend, or their key."""
    owners: dict[str, dict[str, Entry]] = {}
    for entry in (entry for entry in entries if not entry.is_audio):
        name = entry.member.name
        owner = os.path.splitext(name)[0]
        while owner not in stems and len(owner) > len(_key(entry)):
            owner = owner.rpartition(".")[0]
        field = name[len(owner) + 1 :].lower()
        if folders.is_audio_name(f"_.{field.partition('.')[0]}"):  # as in a.flac.txt
            field = field.partition(".")[2]
        owners.setdefault(owner, {})[field] = entry
    return owners


def _labelled(
    row: Utterance, fields: dict[str, Entry], labels: Labels, config: SourceConfig
) -> Utterance:
    values: dict[str, Any] = {}
    for field, entry in sorted(fields.items(), key=lambda item: item[0] != "json"):
        name = entry.member.name
        if entry.problem:
            return row._replace(problem=f"{DAMAGED}: {name} is {entry.problem}")
        try:
            lines = read_lines(InMemory(name, entry.data), encoding=config.encoding)
            text = " ".join(line.text.strip() for line in lines)
            if field != "json":
                is_named = any(getattr(config.columns, one) == field for one in FIELDS)
                values[field if is_named else _USUAL_FIELDS.get(field, field)] = text
            elif isinstance(keys := json.loads(text), dict):
                values = keys
        except W2VError as error:
            return row._replace(problem=f"{DAMAGED}: {error}")
        except (ValueError, RecursionError):
            return row._replace(problem=f"{DAMAGED}: {name} is not valid JSON")
    return labels.added_to(row, values)
