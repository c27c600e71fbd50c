"""Quoting paths for Hydra, so that users need only quote them for their shell."""

import itertools
import os
import re

from w2v.config.python import quote
from w2v.data.sources.shards import is_cuts_name, is_shard_name
from w2v.errors import require

_PATH_KEYS = "data valid audio_root run_dir init_from checkpoint out train test alignments"
_PATH_KEYS += " tokens lexicon lm features den_graph plugins experiment list_settings_for"
_PATH_KEYS += " units km codebook text plot augment.noise augment.rooms"
_OVERRIDE = re.compile(rf"(\+*(?:probe\.|task\.)?(?:{'|'.join(_PATH_KEYS.split())}))=(.*)", re.S)
_LIST_KEYS = "data valid run_dir train test alignments plugins list_settings_for"
_LIST_KEYS += " km augment.noise augment.rooms"
_TOKEN = re.compile(r"""(task\.(?:word_separator|surround))=([^"'].*)""", re.S)


def quote_paths(arguments: list[str]) -> list[str]:
    """And the settings that name a token, which is often punctuation."""
    _refuse_expanded_braces(arguments)
    sweeps = is_multirun(arguments)
    arguments = [_TOKEN.sub(lambda m: f"{m[1]}={quote(m[2])}", word) for word in arguments]
    return [
        f"{match[1]}={_value(match[1].lstrip('+').removeprefix('probe.'), match[2], sweeps)}"
        if (match := _OVERRIDE.fullmatch(argument))
        else argument
        for argument in arguments
    ]


def _refuse_expanded_braces(arguments: list[str]) -> None:
    """A shell makes data=a{0..9}.tar ten settings, of which Hydra would keep the last."""
    for pair in itertools.pairwise(arguments):
        keys, paths = zip(*(word.partition("=")[::2] for word in pair), strict=True)
        are_shards = all(is_shard_name(p) or is_cuts_name(os.path.basename(p)) for p in paths)
        require(
            not (keys[0] == keys[1] and are_shards and paths[0] != paths[1]),
            f"{keys[0]}= is given for one shard after another, as when a shell expands braces. "
            f"Quote the range: '{keys[0]}=shard-{{000..127}}.tar'.",
        )


def is_multirun(arguments: list[str]) -> bool:
    return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))


def _value(key: str, text: str, sweeps: bool) -> str:
    if not _exists(text):
        if text == "null" or re.fullmatch(r"""(["']).*\1""", text, re.S):
            return text
        if key in _LIST_KEYS.split() and re.fullmatch(r"\[.*\]", text, re.S):
            inner = text[1:-1]
            quoted_already = inner.lstrip()[:1] in ("'", '"')
            return text if quoted_already else f"[{','.join(map(quote, _split(inner)))}]"
        if sweeps and "," in text and key not in ("run_dir", "out"):
            return ",".join(map(quote, _split(text)))
    return quote(text)


def _split(text: str) -> list[str]:
    """At commas, except those in braces or inside the name of something that exists."""
    parts = re.split(r",(?![^{}]*\})", text)
    paths = []
    while parts:
        joined = (n for n in range(len(parts), 1, -1) if _exists(",".join(parts[:n]).strip()))
        taken = next(joined, 1)
        paths.append(",".join(parts[:taken]).strip())
        parts = parts[taken:]
    return [path for path in paths if path]


def _exists(path: str) -> bool:
    return os.path.lexists(os.path.expanduser(path))
