"""A folder of features: what it holds, and the journal through which jobs resume and share it."""

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

from w2v.data.rejects import FILE_NAME as REJECTS
from w2v.data.rejects import rejects_table
from w2v.data.stores.readers import DESCRIPTION, FORMAT, JOURNALS, TABLE, VERSION, Entry, holds
from w2v.errors import W2VError, require
from w2v.utils.files import append_text, as_tsv, whole_lines, write_text
from w2v.utils.locks import locked_share
from w2v.utils.settings import changes

TABLES = (REJECTS, TABLE, "feats.scp", "utt2num_frames")
_COLUMNS = ("name", "id", "source", "place", "frames", "note", "audio", "stamp")


class FeatureStore:
    def __init__(self, out: Path, description: dict[str, Any], shard: int, shards: int) -> None:
        self.out = out
        self.files = description["files"]
        self._shard = shard
        self._shards = shards
        self._journals = out / JOURNALS
        self.scratch = self._journals / f"shard-{shard}-of-{shards}"
        self._journal = self._journals / f"{uuid.uuid4().hex}.jsonl"  # one writer for each file
        self._revisions: dict[str, int] = {}
        self.description = self._claim({"format": FORMAT, "version": VERSION, **description})

    def locked(self) -> contextlib.AbstractContextManager[Path]:
        return locked_share(self._journals, self.out, self._shard, self._shards)

    def entries(self) -> dict[str, Entry]:
        """By name, the latest revision. Version 1 has none: there a success outranks the rest."""
        found: dict[str, Entry] = {}
        journals = sorted(self._journals.glob("*.jsonl"), key=lambda path: path.stat().st_mtime_ns)
        for journal in journals:
            for entry in map(json.loads, whole_lines(journal)):
                if _rank(entry) >= _rank(found.get(entry["name"], {})):
                    found[entry["name"]] = entry
        self._revisions = {name: entry.get("revision", 0) for name, entry in found.items()}
        return found

    def holds(self, entry: Entry) -> bool:
        return holds(self.out, self.files, entry)

    def record(self, entry: Entry) -> None:
        """It replaces what `entries` last gave for its name."""
        revision = self._revisions[entry["name"]] = self._revisions.get(entry["name"], 0) + 1
        append_text(self._journal, json.dumps(entry | {"revision": revision}) + "\n")

    def withdraw(self, stale: list[Entry]) -> None:
        """Before they are made again, so that a kill leaves no table that vouches for them."""
        for entry in stale:
            self.record({key: entry[key] for key in ("name", "id", "source")})
            if self.files != "kaldi":  # an archive holds others too
                with contextlib.suppress(OSError):
                    (self.out / entry["place"]).unlink()
        self.write_tables()

    def write_tables(self) -> None:
        """For all shards so far. If another shard finished meanwhile, write them again."""
        written = None
        while written != (entries := self.entries()):
            done = sorted(filter(self.holds, entries.values()), key=lambda entry: entry["name"])
            table = [_COLUMNS, *([entry.get(column, "") for column in _COLUMNS] for entry in done)]
            write_text(self.out / TABLE, as_tsv(table))
            rejected = [(e["source"], e["reason"]) for e in entries.values() if "reason" in e]
            write_text(self.out / REJECTS, rejects_table(sorted(rejected)))
            if self.files == "kaldi":
                folder = os.path.abspath(self.out)
                scp = (f"{entry['name']} {folder}/{entry['place']}\n" for entry in done)
                write_text(self.out / "feats.scp", "".join(scp))
                counts = (f"{entry['name']} {entry['frames']}\n" for entry in done)
                write_text(self.out / "utt2num_frames", "".join(counts))
            written = entries

    def _claim(self, description: dict[str, Any]) -> dict[str, Any]:
        """Features made in two different ways must never mix in one folder."""
        path = self.out / DESCRIPTION
        for name in TABLES:
            require(
                not (self.out / name).exists() or path.is_file(),
                f"{self.out} has a {name} that this would replace. Choose another out=.",
            )
        if not path.is_file():
            write_text(path, json.dumps(description, indent=2) + "\n")
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise W2VError(f"{path} is not JSON. Choose another out=.") from error
        require(isinstance(stored, dict), f"{path} is not w2v's. Choose another out=.")
        # Where the checkpoint lies may change; its weights may not.
        free = ["checkpoint"]
        if stored.get("version") == 1:  # whose weights the caller checks, by `reproduces`
            free += ["version", "weights"]
        changed = changes(stored, {k: v for k, v in description.items() if k not in free})
        require(
            not changed,
            f"{self.out} holds other features: {'; '.join(changed)}. Choose another out=.",
        )
        return stored


def _rank(entry: Entry) -> tuple[int, bool]:
    return entry.get("revision", 0), "place" in entry
