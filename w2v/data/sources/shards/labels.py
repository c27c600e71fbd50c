"""The id, transcript, speaker and label among the keys or columns that describe a recording."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from w2v.data.source import ColumnsConfig
from w2v.data.sources import columns
from w2v.data.utterance import Utterance

FIELDS = ("id", "text", "speaker", "label")


class Labels:
    """Keeps what it read and ignored, for the log."""

    def __init__(self, config: ColumnsConfig, usual: Mapping[str, str] = columns.USUAL_NAMES):
        self.config = config
        self.read: dict[str, str] = {}  # the field, by its key
        self.seen: set[str] = set()
        self._usual = {field: usual[field] for field in FIELDS}
        self.keys_for = functools.lru_cache(maxsize=1000)(self._keys_for)

    def added_to(self, row: Utterance, values: Mapping[str, Any]) -> Utterance:
        found: dict[str, Any] = {
            field: str(value).strip()
            for field, key in self.keys_for(tuple(values)).items()
            if isinstance(value := values[key], str | int | float)
        }
        return row._replace(**{f: value for f, value in found.items() if value or f == "text"})

    def notes(self, used: Iterable[str] = ()) -> list[str]:
        """`used` are the keys that the caller reads."""
        read = [
            key if key == field else f"{key} as the {field}" for key, field in self.read.items()
        ]
        ignored = sorted(self.seen - set(self.read) - set(used))[:50]
        parts = [
            f"{verb} {', '.join(name[:60] for name in names)}"
            for verb, names in (("reading", sorted(read)), ("ignoring", ignored))
            if names
        ]
        notes = [f"{'; '.join(parts)} (see columns.FIELD=)"] if parts else []
        present = set(map(columns.typeable, self.seen))
        for field in FIELDS:
            name = getattr(self.config, field)
            if name is not None and columns.typeable(name) not in present:
                notes.append(f"columns.{field}={name} does not apply where there is no such key")
        return notes

    def _keys_for(self, keys: tuple[str, ...]) -> dict[str, str]:
        names = [columns.plain_name(key) for key in keys]
        found = columns.find_columns(names, self.config, self._usual)
        self.seen.update(keys)
        self.read |= {keys[position]: field for field, position in found.items()}
        return {field: keys[position] for field, position in found.items()}
