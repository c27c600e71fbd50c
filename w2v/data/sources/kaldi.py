"""Kaldi data folders: wav.scp, with segments, text and utt2spk where they exist.

A "command |" in wav.scp is never run. The usual commands are read as a file and some options.
"""

import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

from w2v.data.sources.list_file import ListFile, Repeats, distinct_ids
from w2v.data.utterance import Utterance
from w2v.utils.lines import Line, is_comment, unquote
from w2v.utils.places import Place

# For each program: options that change nothing w2v hears, without and with a value.
_HARMLESS = {
    "flac": (r"-[cdsf]+|--(decode|stdout|silent|totally-silent|force)", ""),
    "sox": (
        r"-[qGDRLsu12]|-V\d?|--(no-dither|no-show-progress|ignore-length)",
        "-t -b -e --type --bits --encoding --endian",
    ),
    "sph2pipe": (r"-[pua]", "-f"),
    "ffmpeg": (
        r"-(y|vn|nostdin|nostats|hide_banner|bitexact)",
        "-v -loglevel -f -acodec -c:a -ab -b:a -threads -sample_fmt",
    ),
    "cat": (r"(?!)", ""),
}
_MEANINGFUL = {
    "sox": {"-r": "rate", "--rate": "rate", "-c": "channels", "--channels": "channels"},
    "sph2pipe": {"-c": "channel", "-t": "range"},
    "ffmpeg": {"-i": "input", "-ar": "rate", "-ac": "channels", "-map_channel": "map_channel"}
    | {"-af": "pan", "-filter:a": "pan"},
}
_VALUES = {
    "rate": r"(\d{1,9}(?:\.\d+)?)(k?)",
    "channels": r".*",
    "channel": r"[1-9]\d*",
    "map_channel": r"0\.0\.(\d+)",
    "pan": r"pan=(?:mono|1c)\|c0=c(\d+)",
    "range": r"(\d{0,9}(?:\.\d*)?):(\d{0,9}(?:\.\d*)?)",
}
_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")


def companions(scp: Place) -> list[Place]:
    # Another .scp in the folder may list other recordings than these files describe.
    names = ["text", "utt2spk", "segments"] if scp.name == "wav.scp" else []
    return [file for name in names if (file := scp.with_name(name)).is_file()]


def read_kaldi(scp: ListFile) -> Iterator[Utterance]:
    beside = {file.name: scp.beside(file.name) for file in companions(scp.path)}
    texts = read_by_id(beside["text"]) if "text" in beside else {}
    speakers = read_by_id(beside["utt2spk"]) if "utt2spk" in beside else {}

    rows = distinct_ids((line, _recording(line)) for line in scp.content())
    if segments := beside.get("segments"):
        segments.say_times_are_seconds("Kaldi")
        recordings = {recording.id: recording for recording in rows}
        rows = distinct_ids((line, _segment(line, recordings)) for line in segments.content())
    for row in rows:
        yield row._replace(text=texts.get(row.id), speaker=speakers.get(row.id))


def read_by_id(file: ListFile) -> dict[str, str]:
    """Lines of an id and its value. A comment is harmless, as no utterance asks for it."""
    values: dict[str, str] = {}
    repeats = Repeats()
    for line in file.lines():
        key, value = _key_and_rest(line)
        values[key] = value
        if not is_comment(line):
            repeats.add(line, key, tuple(value.split()))
    repeats.check()
    return values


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


def from_command(name: str, command: str) -> Utterance:
    """The utterance that `command` would print, or one whose `problem` says what is refused."""
    fields: dict[str, Any] = {}  # of the utterance
    try:
        for stage in _stages(command):
            _read_stage(stage, fields)
        if "path" not in fields:
            raise ValueError("it names no audio file")
    except ValueError as refusal:
        problem = f"unsupported command: {refusal}; write its output to a file and list that"
        return Utterance(name, command, problem=problem)
    return Utterance(name, **fields)


def _stages(command: str) -> list[list[str]]:
    if re.search(r"[$`]", re.sub(r"'[^']*'", "", command)):
        raise ValueError("it needs a shell to expand $ or `")
    lexer = shlex.shlex(command.rstrip("| \t"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    stages: list[list[str]] = [[]]
    for word in lexer:
        if word == "|":
            stages.append([])
        elif word and not word.strip("();<>|&"):
            raise ValueError(f"it needs a shell for {word}")
        else:
            stages[-1].append(word)
    return stages


def _read_stage(words: list[str], fields: dict[str, Any]) -> None:
    program = os.path.basename(words[0]) if words else "an empty command"
    if program not in _HARMLESS:
        raise ValueError(f"{program} is not one of {', '.join(_HARMLESS)}")
    words, effects = _split_sox_effects(words[1:]) if program == "sox" else (words[1:], [])
    _read_sox_effects(effects, fields)
    flags, valued = _HARMLESS[program]
    meanings = _MEANINGFUL.get(program, {})
    files: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word in _STANDARD_STREAMS or not word.startswith("-"):
            files.append(word)
            continue
        if re.fullmatch(flags, word):
            continue
        option, value = _split_option(word, program)
        if option not in meanings and option not in valued.split():
            raise ValueError(f"{program} option {option} is not supported")
        value = value or next(remaining, "")
        if meanings.get(option) == "input":
            files.append(value)
        elif option in meanings:
            if program in ("sox", "ffmpeg") and not files:
                raise ValueError(f"{program} option {option} before the input overrides its header")
            _apply(meanings[option], value, fields)
    for file in files:
        if file not in _STANDARD_STREAMS:
            if "path" in fields or "://" in file:
                raise ValueError(f"{program} must read one local file, not {file}")
            fields["path"] = file


def _split_option(word: str, program: str) -> tuple[str, str]:
    if word.startswith("--"):
        return word.partition("=")[::2]
    return (word, "") if program == "ffmpeg" else (word[:2], word[2:])


def _split_sox_effects(words: list[str]) -> tuple[list[str], list[str]]:
    """Effects follow the output, which is the last lone dash."""
    end = max((i + 1 for i, word in enumerate(words) if word == "-"), default=len(words))
    return words[:end], words[end:]


def _read_sox_effects(words: list[str], fields: dict[str, Any]) -> None:
    remaining = iter(word for word in words if not re.fullmatch("-[qlmhv]", word))
    for effect in remaining:
        if effect not in ("rate", "channels", "remix"):
            raise ValueError(f"sox effect {effect} is not supported")
        value = next(remaining, "")
        if effect != "remix" or value not in ("1,2", "1-2"):
            _apply("channel" if effect == "remix" else effect, value, fields)


def _apply(meaning: str, value: str, fields: dict[str, Any]) -> None:
    """w2v mixes channels down anyway, so a channel count needs nothing."""
    match = re.fullmatch(_VALUES[meaning], value)
    if not match:
        raise ValueError(f"{'filter' if meaning == 'pan' else meaning} {value} is not supported")
    if meaning == "rate":
        rate = round(float(match[1]) * (1000 if match[2] else 1))
        fields["via_rate"] = max(1000, min(rate, fields.get("via_rate", rate)))
    elif meaning == "channel":
        fields.setdefault("channel", int(value) - 1)
    elif meaning in ("map_channel", "pan"):
        fields.setdefault("channel", int(match[1]))
    elif meaning == "range":
        fields["offset"] = float(match[1] or 0)
        fields["duration"] = max(0.0, float(match[2]) - fields["offset"]) if match[2] else None
