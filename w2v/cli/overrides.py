"""Quoting paths for Hydra, so that users need only quote them for their shell."""

import os
import re

from hydra.core.override_parser.types import Quote, QuotedString

_PATH_KEYS = "data valid audio_root run_dir init_from checkpoint out train test alignments"
_PATH_KEYS += " tokens lexicon lm features den_graph"
_OVERRIDE = re.compile(rf"(\+*(?:probe\.|task\.)?(?:{'|'.join(_PATH_KEYS.split())}))=(.*)", re.S)
_LIST_KEYS = ("data", "valid", "run_dir", "train", "test", "alignments")


_TOKEN = re.compile(r"""(task\.(?:word_separator|surround))=([^"'].*)""", re.S)


def quote_paths(arguments: list[str]) -> list[str]:
    """And the settings that name a token, which is often punctuation."""
    sweeps = is_multirun(arguments)
    arguments = [_TOKEN.sub(lambda m: f"{m[1]}={_quote(m[2])}", word) for word in arguments]
    return [
        f"{match[1]}={_value(match[1].lstrip('+').removeprefix('probe.'), match[2], sweeps)}"
        if (match := _OVERRIDE.fullmatch(argument))
        else argument
        for argument in arguments
    ]


def value_of(key: str, arguments: list[str]) -> str | None:
    """What the user gave for a key, before Hydra sees it."""
    given = [word.partition("=")[2] for word in arguments if word.lstrip("+").startswith(f"{key}=")]
    if not given or given[-1] in ("", "null"):
        return None
    quoted = not _exists(given[-1]) and re.fullmatch(r"""(["'])(.*)\1""", given[-1], re.S)
    return quoted[2] if quoted else given[-1]


def is_multirun(arguments: list[str]) -> bool:
    return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))


def _value(key: str, text: str, sweeps: bool) -> str:
    if not _exists(text):
        if text == "null" or re.fullmatch(r"""(["']).*\1""", text, re.S):
            return text
        inner = text[1:-1] if key in _LIST_KEYS and re.fullmatch(r"\[.*\]", text, re.S) else None
        if inner is not None:
            quoted_already = inner.lstrip()[:1] in ("'", '"')
            return text if quoted_already else f"[{','.join(map(_quote, _split(inner)))}]"
        if sweeps and "," in text and key not in ("run_dir", "out"):
            return ",".join(map(_quote, _split(text)))
    return _quote(text)


def _split(text: str) -> list[str]:
    """At commas, except those inside the name of something that exists."""
    parts, paths = text.split(","), []
    while parts:
        joined = (n for n in range(len(parts), 1, -1) if _exists(",".join(parts[:n]).strip()))
        taken = next(joined, 1)
        paths.append(",".join(parts[:taken]).strip())
        parts = parts[taken:]
    return [path for path in paths if path]


def _quote(path: str) -> str:
    """${seed} and the like stay interpolations, unless a file really has that name."""
    if _exists(path):
        path = path.replace("${", "\\${")
    return QuotedString(path, Quote.single).with_quotes()


def _exists(path: str) -> bool:
    return os.path.lexists(os.path.expanduser(path))
