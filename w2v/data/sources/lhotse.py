"""Lhotse's recordings, supervisions and cuts, and its Shar shards."""

import contextlib
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

from w2v.data.sources import json_lines
from w2v.data.sources.archives import Archive, Item
from w2v.data.sources.columns import USUAL_NAMES
from w2v.data.sources.json_lines import Entries, Entry
from w2v.data.sources.kaldi import from_command
from w2v.data.sources.list_file import ListFile, Repeats, distinct_ids
from w2v.data.utterance import Utterance
from w2v.errors import require
from w2v.utils.lines import Line
from w2v.utils.places import Place


def is_entry(entry: Entry) -> bool:
    if "audio_filepath" in entry or "audio_file" in entry:  # these are NeMo's
        return False
    is_cut = "supervisions" in entry or str(entry.get("type")).endswith("Cut")
    has_path = not entry.keys().isdisjoint(USUAL_NAMES["path"].split())
    return is_cut or "sources" in entry or ("recording_id" in entry and not has_path)


def companions(manifest: Place) -> list[Place]:
    """The recordings of a file of supervisions."""
    file = manifest.with_name(manifest.name.replace("supervisions", "recordings"))
    return [file] if file != manifest and file.is_file() else []


def read_manifest(file: ListFile, entries: Entries) -> Iterator[Utterance]:
    file.say_times_are_seconds("Lhotse")
    recordings = functools.cache(lambda: _recordings_beside(file))
    return distinct_ids((line, _read_entry(line, entry, recordings)) for line, entry in entries)


def read_shar(archive: Archive, lines: Iterable[Line]) -> Iterator[Utterance]:
    """A Shar tar has each cut's audio, which is cut already.

    Members are found by id and not by position, which damage would shift.
    """
    audio: dict[str, deque[Item]] = defaultdict(deque)
    for item in archive.audio():
        audio[item.member.name.rpartition(".")[0]].append(item)
    for line, cut in json_lines.entries(lines):
        with _refusing_malformed(line):
            row = Utterance(str(cut["id"]), archive.shard.file.path)
            row = _supervised(row, cut.get("supervisions") or [])
        yield archive.locate(row, row.id, audio[row.id].popleft() if audio[row.id] else None)


@contextlib.contextmanager
def _refusing_malformed(line: Line) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        problem = f"this is no whole Lhotse entry ({type(error).__name__}: {error})"
        raise line.error(problem) from error


def _read_entry(line: Line, entry: Entry, recordings: Callable[[], dict[str, Entry]]) -> Utterance:
    with _refusing_malformed(line):
        if "sources" in entry:
            return _recording(entry, None)
        if "recording_id" in entry:
            return _span(line, entry, recordings().get(entry["recording_id"]), [entry])
        return _span(line, entry, entry.get("recording"), entry.get("supervisions", []))


def _recordings_beside(supervisions: ListFile) -> dict[str, Entry]:
    files = companions(supervisions.path)
    require(
        files,
        f"{supervisions.path} has Lhotse supervisions, which need their recordings beside them, "
        "under the same name with 'recordings' in place of 'supervisions'.",
    )
    lines = supervisions.beside(files[0].name).content()
    below_title = itertools.dropwhile(
        lambda line: not json_lines.JSON_START.match(line.text), lines
    )
    recordings: dict[str, Entry] = {}
    repeats = Repeats()
    for line, entry in json_lines.entries(below_title):
        if not isinstance(entry.get("id"), str | int):
            raise line.error("a Lhotse recording needs an id")
        repeats.add(line, entry["id"], str(entry.get("sources")))
        recordings[entry["id"]] = entry
    repeats.check()
    return recordings


def _recording(entry: Entry, channel: int | list[int] | None) -> Utterance:
    name = str(entry["id"])
    sources = entry["sources"]
    wanted = [channel] if isinstance(channel, int) else channel or sources[0]["channels"]
    source = next((s for s in sources if wanted[0] in s["channels"]), sources[0])
    row = Utterance(name, source["source"].strip())
    effects = [t["name"] for t in entry.get("transforms") or [] if t["name"] != "Resample"]
    if source["type"] == "command":
        row = from_command(name, row.path)
    elif source["type"] not in ("file", "url"):
        problem = f"unsupported entry: a Lhotse source of type {source['type']}; save it as a file"
        return Utterance(name, row.path[:200] or name, problem=problem)
    if effects:
        return row._replace(problem=f"unsupported entry: Lhotse transform {effects[0]}")
    if not set(wanted) <= set(source["channels"]):
        return row._replace(problem=f"no such channel: no one Lhotse source has all of {wanted}")
    if len(wanted) == 1 < len(source["channels"]) and row.channel is None:
        return row._replace(channel=source["channels"].index(wanted[0]))
    return row


def _span(
    line: Line, entry: Entry, recording: Entry | None, supervisions: list[Entry]
) -> Utterance:
    name = str(entry["id"])
    if recording is None:
        kind = entry.get("type", "entry")
        return Utterance(
            name, name, problem=f"unsupported entry: a Lhotse {kind} without a recording"
        )
    row = _recording(recording, entry.get("channel"))
    return _supervised(row, supervisions)._replace(
        id=name,
        offset=row.offset + line.seconds(entry["start"], "start"),
        duration=line.seconds(entry["duration"], "duration"),
    )


def _supervised(row: Utterance, supervisions: list[Entry]) -> Utterance:
    supervisions = sorted(supervisions, key=lambda supervision: supervision["start"])
    texts = [one["text"].strip() for one in supervisions if one.get("text")]
    speaker = supervisions[0].get("speaker") if supervisions else None
    return row._replace(
        text=" ".join(texts) or None, speaker=None if speaker is None else str(speaker).strip()
    )
