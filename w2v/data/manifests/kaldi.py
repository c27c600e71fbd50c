"""Kaldi data folders: wav.scp, with segments, text and utt2spk where they exist."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from w2v.data.manifests.pipes import from_command
from w2v.data.utterance import Utterance
from w2v.utils.lines import Line, content_lines, unquote


def read_kaldi(wav_scp: Path) -> Iterator[Utterance]:
    # Another .scp in the folder may list other recordings than these files describe.
    companions = wav_scp.name == "wav.scp"
    texts = _table(wav_scp.with_name("text")) if companions else {}
    speakers = _table(wav_scp.with_name("utt2spk")) if companions else {}
    segments = wav_scp.with_name("segments")
    rows = (_recording(line) for line in itertools.dropwhile(_is_title, content_lines(wav_scp)))
    if companions and segments.is_file():
        recordings = {recording.id: recording for recording in rows}
        rows = (_segment(line, recordings) for line in content_lines(segments))
    for row in rows:
        yield row._replace(text=texts.get(row.id), speaker=speakers.get(row.id))


def _is_title(line: Line) -> bool:
    """Words with no sign of a path or a command."""
    return len(line.text.split()) != 2 and not re.search(r"[/\\|]|\.\w", line.text)


def _table(file: Path) -> dict[str, str]:
    return dict(map(_key_and_rest, content_lines(file))) if file.is_file() else {}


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
    if len(fields) not in (4, 5) or not all(field.isdecimal() for field in fields[4:]):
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
