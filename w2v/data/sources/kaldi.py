"""Kaldi data folders: wav.scp, with segments, text and utt2spk where they exist."""

import re
from collections.abc import Iterator

from w2v.data.sources.list_file import ListFile
from w2v.data.sources.pipes import from_command
from w2v.data.sources.repeats import SAME_ID, distinct_ids
from w2v.data.utterance import Utterance
from w2v.utils.lines import Line, is_comment, unquote
from w2v.utils.places import Place


def companions(scp: Place) -> list[Place]:
    # Another .scp in the folder may list other recordings than these files describe.
    names = ["text", "utt2spk", "segments"] if scp.name == "wav.scp" else []
    return [file for name in names if (file := scp.with_name(name)).is_file()]


def read_kaldi(scp: ListFile) -> Iterator[Utterance]:
    beside = {file.name: scp.beside(file.name) for file in companions(scp.path)}
    texts = read_by_id(beside["text"]) if "text" in beside else {}
    speakers = read_by_id(beside["utt2spk"]) if "utt2spk" in beside else {}

    rows = distinct_ids(scp, _recordings(scp, scp.content()))
    if segments := beside.get("segments"):
        segments.keep_seconds("Kaldi")
        recordings = {recording.id: recording for recording in rows}
        cut = ((line, _segment(line, recordings)) for line in segments.content())
        rows = distinct_ids(segments, cut)
    for row in rows:
        yield row._replace(text=texts.get(row.id), speaker=speakers.get(row.id))


def read_by_id(file: ListFile) -> dict[str, str]:
    """Lines of an id and its value. A comment is harmless, as no utterance asks for it."""
    values: dict[str, str] = {}
    for line in file.lines():
        key, value = _key_and_rest(line)
        earlier = values.setdefault(key, value)
        if earlier != value and earlier.split() != value.split() and not is_comment(line):
            first = next(other for other in file.lines() if other.text.split()[0] == key)
            raise line.error("this row " + SAME_ID.format(first.number))
        values[key] = value
    return values


def _recordings(scp: ListFile, lines: Iterator[Line]) -> Iterator[tuple[Line, Utterance]]:
    in_title = True
    for line in lines:
        if in_title := in_title and _is_title(line):
            scp.skip_title(line)
        else:
            yield line, _recording(line)


def _is_title(line: Line) -> bool:
    """Words with no sign of a path or a command."""
    return len(line.text.split()) != 2 and not re.search(r"[/\\|]|\.\w", line.text)


def _key_and_rest(line: Line) -> tuple[str, str]:
    key, *rest = line.text.split(None, 1)
    return key, "".join(rest).strip()


def _recording(line: Line) -> Utterance:
    name, source = _key_and_rest(line)
    if not source:
        raise line.error("expected an id, then a path or a command")
    if source.endswith("|"):
        return from_command(name, source)
    if re.search(r"\.ark:\d+$", source):
        problem = "unsupported entry: audio inside a Kaldi archive; unpack it with wav-copy"
        return Utterance(name, source, problem=problem)
    return Utterance(name, unquote(source))


def _segment(line: Line, recordings: dict[str, Utterance]) -> Utterance:
    fields = line.text.split()
    if len(fields) not in (4, 5) or not re.fullmatch(r"\d{0,4}", "".join(fields[4:])):
        raise line.error(
            "expected an utterance, its recording, a start, an end and maybe a channel"
        )
    name, key = fields[:2]
    if key not in recordings:
        return Utterance(name, key, problem=f"unknown recording: wav.scp has no {key}")
    recording = recordings[key]
    start = line.seconds(fields[2], "the start", decimal_comma=True)
    end = recording.duration
    if not re.fullmatch(r"-1([.,]0*)?", fields[3]):  # -1 means the end of the recording
        end = line.seconds(fields[3], "the end", decimal_comma=True)
    return recording._replace(
        id=name,
        offset=recording.offset + start,
        duration=None if end is None else max(0.0, end - start),
        channel=int(fields[4]) if fields[4:] and recording.channel is None else recording.channel,
    )
