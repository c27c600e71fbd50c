"""JSON manifests: NeMo's, and Lhotse's recordings, supervisions and cuts."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from w2v.data.manifests.pipes import from_command
from w2v.data.utterance import Utterance
from w2v.utils.lines import Line, content_lines, id_from_path

Record = dict[str, Any]
JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$))')


def read_manifest(file: Path) -> Iterator[Utterance]:
    recordings = functools.cache(_recordings_beside)
    for line, record in _records(file):
        try:
            yield _utterance(line, record, recordings)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise line.error(
                f"this is no whole NeMo or Lhotse entry ({type(error).__name__}: {error})"
            ) from error


def _records(file: Path) -> Iterator[tuple[Line, Record]]:
    """From JSON lines or from one JSON array, after any title."""
    lines = itertools.dropwhile(lambda line: not JSON_START.match(line.text), content_lines(file))
    for line in lines:
        block = (
            [line, *lines] if line.text.strip()[0] == "[" or line.text.strip() == "{" else [line]
        )
        try:
            value = json.loads("\n".join(part.text for part in block))
        except json.JSONDecodeError as error:
            raise block[error.lineno - 1].error(f"not valid JSON ({error.msg})") from error
        except RecursionError as error:
            raise line.error("the JSON is nested too deeply") from error
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise line.error("expected a JSON object for each utterance")
            yield line, {key.lower(): field for key, field in record.items()}


def _utterance(
    line: Line, record: Record, recordings: Callable[[Path], dict[str, Record]]
) -> Utterance:
    if "audio_filepath" in record or "audio_file" in record:
        return _nemo(line, record)
    if "sources" in record:
        return _recording(record, None)
    if "recording_id" in record:
        recording = recordings(line.file).get(record["recording_id"])
        return _span(line, record, recording, [record])
    if "supervisions" in record or str(record.get("type")).endswith("Cut"):
        return _span(line, record, record.get("recording"), record.get("supervisions", []))
    raise line.error("expected NeMo's audio_filepath, or a Lhotse recording, supervision or cut")


def _nemo(line: Line, record: Record) -> Utterance:
    path = record["audio_filepath" if "audio_filepath" in record else "audio_file"].strip()
    # Without an offset the duration only describes the file, and the decoded length is better.
    offset = duration = None
    if record.get("offset") not in (None, ""):
        offset = line.seconds(record["offset"], "offset")
        duration = line.seconds(record.get("duration") or 0, "duration") or None
    text, label, speaker = (_text(record.get(key)) for key in ("text", "label", "speaker"))
    name = id_from_path(path, offset or None)
    return Utterance(name, path, text, offset or 0.0, duration, label=label, speaker=speaker)


def _recording(record: Record, channel: int | list[int] | None) -> Utterance:
    name, sources = str(record["id"]), record["sources"]
    wanted = [channel] if isinstance(channel, int) else channel or sources[0]["channels"]
    source = next((s for s in sources if wanted[0] in s["channels"]), sources[0])
    row = Utterance(name, source["source"].strip())
    effects = [t["name"] for t in record.get("transforms") or [] if t["name"] != "Resample"]
    if source["type"] == "command":
        row = from_command(name, row.path)
    elif source["type"] != "file":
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
    line: Line, record: Record, recording: Record | None, supervisions: list[Record]
) -> Utterance:
    name = str(record["id"])
    if recording is None:
        kind = record.get("type", "entry")
        return Utterance(
            name, name, problem=f"unsupported entry: a Lhotse {kind} without a recording"
        )
    row = _recording(recording, record.get("channel"))
    supervisions = sorted(supervisions, key=lambda supervision: supervision["start"])
    return row._replace(
        id=name,
        offset=row.offset + line.seconds(record["start"], "start"),
        duration=line.seconds(record["duration"], "duration"),
        text=" ".join(s["text"].strip() for s in supervisions if s.get("text")) or None,
        speaker=_text(supervisions[0].get("speaker")) if supervisions else None,
    )


def _recordings_beside(supervisions: Path) -> dict[str, Record]:
    file = supervisions.with_name(supervisions.name.replace("supervisions", "recordings"))
    if file == supervisions or not file.is_file():
        raise next(content_lines(supervisions)).error(
            "Lhotse supervisions need their recordings beside them, under the same name with "
            "'recordings' in place of 'supervisions'"
        )
    return {record["id"]: record for _, record in _records(file)}


def _text(value: object) -> str | None:
    return None if value is None else str(value).strip()
