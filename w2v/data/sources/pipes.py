"""Kaldi's "command |" entries. None is run: the usual ones are read as a file and options."""

import os
import re
import shlex
from typing import Any

from w2v.data.utterance import Utterance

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
_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")


class _Refused(Exception):
    pass


def from_command(name: str, command: str) -> Utterance:
    """The utterance that `command` would print, or one whose `problem` says what is refused."""
    found: dict[str, Any] = {}
    try:
        for stage in _stages(command):
            _read_stage(stage, found)
        if "path" not in found:
            raise _Refused("it names no audio file")
    except (_Refused, ValueError) as refusal:
        problem = f"unsupported command: {refusal}; write its output to a file and list that"
        return Utterance(name, command, problem=problem)
    return Utterance(name, **found)


def _stages(command: str) -> list[list[str]]:
    if re.search(r"[$`]", re.sub(r"'[^']*'", "", command)):
        raise _Refused("it needs a shell to expand $ or `")
    lexer = shlex.shlex(command.rstrip("| \t"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    stages: list[list[str]] = [[]]
    for word in lexer:
        if word == "|":
            stages.append([])
        elif word and not word.strip("();<>|&"):
            raise _Refused(f"it needs a shell for {word}")
        else:
            stages[-1].append(word)
    return stages


def _read_stage(words: list[str], found: dict[str, Any]) -> None:
    program = os.path.basename(words[0]) if words else "an empty command"
    if program not in _HARMLESS:
        raise _Refused(f"{program} is not one of {', '.join(_HARMLESS)}")
    words, effects = _split_sox_effects(words[1:]) if program == "sox" else (words[1:], [])
    _read_sox_effects(effects, found)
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
            raise _Refused(f"{program} option {option} is not supported")
        value = value or next(remaining, "")
        if meanings.get(option) == "input":
            files.append(value)
        elif option in meanings:
            if program in ("sox", "ffmpeg") and not files:
                raise _Refused(f"{program} option {option} before the input overrides its header")
            _apply(meanings[option], value, found)
    for file in files:
        if file not in _STANDARD_STREAMS:
            if "path" in found or "://" in file:
                raise _Refused(f"{program} must read one local file, not {file}")
            found["path"] = file


def _split_option(word: str, program: str) -> tuple[str, str]:
    if word.startswith("--"):
        return word.partition("=")[::2]
    return (word, "") if program == "ffmpeg" else (word[:2], word[2:])


def _split_sox_effects(words: list[str]) -> tuple[list[str], list[str]]:
    """Effects follow the output, which is the last lone dash."""
    end = max((i + 1 for i, word in enumerate(words) if word == "-"), default=len(words))
    return words[:end], words[end:]


def _read_sox_effects(words: list[str], found: dict[str, Any]) -> None:
    remaining = iter(word for word in words if not re.fullmatch("-[qlmhv]", word))
    for effect in remaining:
        if effect not in ("rate", "channels", "remix"):
            raise _Refused(f"sox effect {effect} is not supported")
        value = next(remaining, "")
        if effect != "remix" or value not in ("1,2", "1-2"):
            _apply("channel" if effect == "remix" else effect, value, found)


def _apply(meaning: str, value: str, found: dict[str, Any]) -> None:
    """w2v mixes channels down anyway, so a channel count needs nothing."""
    if meaning == "rate" and (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)(k?)", value)):
        rate = round(float(match[1]) * (1000 if match[2] else 1))
        found["via_rate"] = max(1000, min(rate, found.get("via_rate", rate)))
    elif meaning == "channel" and re.fullmatch(r"[1-9]\d*", value):
        found.setdefault("channel", int(value) - 1)
    elif (meaning == "map_channel" and (match := re.fullmatch(r"0\.0\.(\d+)", value))) or (
        meaning == "pan" and (match := re.fullmatch(r"pan=(?:mono|1c)\|c0=c(\d+)", value))
    ):
        found.setdefault("channel", int(match[1]))
    elif meaning == "range" and (
        match := re.fullmatch(r"(\d{0,9}(?:\.\d*)?):(\d{0,9}(?:\.\d*)?)", value)
    ):
        found["offset"] = float(match[1] or 0)
        found["duration"] = max(0.0, float(match[2]) - found["offset"]) if match[2] else None
    elif meaning != "channels":
        raise _Refused(f"{'filter' if meaning == 'pan' else meaning} {value} is not supported")
