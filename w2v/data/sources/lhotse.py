"""Lhotse's recordings, supervisions and cuts."""

from collections.abc import Callable
from typing import Any

from w2v.data.sources.pipes import from_command
from w2v.data.utterance import Utterance
from w2v.utils.lines import Line

Entry = dict[str, Any]


def is_recording_or_cut(entry: Entry) -> bool:
    return "sources" in entry or "supervisions" in entry or str(entry.get("type")).endswith("Cut")


def read_entry(line: Line, entry: Entry, recordings: Callable[[], dict[str, Entry]]) -> Utterance:
    if "sources" in entry:
        return _recording(entry, None)
    if "recording_id" in entry:
        return _span(line, entry, recordings().get(entry["recording_id"]), [entry])
    return _span(line, entry, entry.get("recording"), entry.get("supervisions", []))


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
    return supervised(row, supervisions)._replace(
        id=name,
        offset=row.offset + line.seconds(entry["start"], "start"),
        duration=line.seconds(entry["duration"], "duration"),
    )


def supervised(row: Utterance, supervisions: list[Entry]) -> Utterance:
    supervisions = sorted(supervisions, key=lambda supervision: supervision["start"])
    return row._replace(
        text=" ".join(s["text"].strip() for s in supervisions if s.get("text")) or None,
        speaker=_text(supervisions[0].get("speaker")) if supervisions else None,
    )


def _text(value: object) -> str | None:
    return None if value is None else str(value).strip()
