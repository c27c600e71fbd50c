"""A folder of features: what it holds, and the journal through which jobs resume and share it."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from w2v.data.rejects import FILE_NAME as REJECTS
from w2v.data.rejects import rejects_table
from w2v.data.stores.readers import DESCRIPTION, FORMAT, TABLE, VERSION
from w2v.errors import W2VError, require
from w2v.utils.files import (
    append_text,
    as_tsv,
    remove_partial_files,
    whole_lines,
    write_error,
    write_text,
)
from w2v.utils.settings import changes

Entry = dict[str, Any]  # name, id, source, and either place, frames and note, or reason


class FeatureStore:
    def __init__(self, out: Path, description: dict[str, Any], shard: int, shards: int) -> None:
        self.out = out
        self._kaldi = description["files"] == "kaldi"
        self._journals = out / ".journal"
        self.scratch = self._journals / f"shard-{shard}-of-{shards}"
        self._journal = self._journals / f"{uuid.uuid4().hex}.jsonl"  # one writer for each file
        self.description = self._claim({"format": FORMAT, "version": VERSION, **description})
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise write_error(self.scratch, error) from error
        remove_partial_files(self.scratch)

    def entries(self) -> dict[str, Entry]:
        """By name. A success outranks a rejection, and a later entry an earlier one."""
        found: dict[str, Entry] = {}
        journals = sorted(self._journals.glob("*.jsonl"), key=lambda path: path.stat().st_mtime_ns)
        for journal in journals:
            for entry in map(json.loads, whole_lines(journal)):
                if "place" in entry or "place" not in found.get(entry["name"], {}):
                    found[entry["name"]] = entry
        return found

    def holds(self, entry: Entry) -> bool:
        """Whether the entry's file is still there. A power cut can leave an empty one."""
        place = entry.get("place", "")
        path = self.out / (place.rpartition(":")[0] if self._kaldi else place)
        return bool(place) and path.is_file() and path.stat().st_size > 0

    def record(self, entry: Entry) -> None:
        append_text(self._journal, json.dumps(entry) + "\n")

    def write_tables(self) -> None:
        """For all shards so far. If another shard finished meanwhile, write them again."""
        written = None
        while written != (entries := self.entries()):
            done = sorted((e for e in entries.values() if "place" in e), key=lambda e: e["name"])
            columns = ("name", "id", "source", "place", "frames", "note")
            table = [columns, *([entry[column] for column in columns] for entry in done)]
            write_text(self.out / TABLE, as_tsv(table))
            rejected = [(e["source"], e["reason"]) for e in entries.values() if "reason" in e]
            write_text(self.out / REJECTS, rejects_table(sorted(rejected)))
            if self._kaldi:
                folder = os.path.abspath(self.out)
                scp = (f"{entry['name']} {folder}/{entry['place']}\n" for entry in done)
                write_text(self.out / "feats.scp", "".join(scp))
                counts = (f"{entry['name']} {entry['frames']}\n" for entry in done)
                write_text(self.out / "utt2num_frames", "".join(counts))
            written = entries

    def _claim(self, description: dict[str, Any]) -> dict[str, Any]:
        """Features made in two different ways must never mix in one folder."""
        path = self.out / DESCRIPTION
        for name in (REJECTS, TABLE, "feats.scp", "utt2num_frames"):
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
