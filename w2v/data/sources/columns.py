"""Which column of a table, or key of a JSON manifest, gives which field of an utterance."""

import re
from collections.abc import Mapping, Sequence

from w2v.data.source import ColumnsConfig
from w2v.utils.settings import as_paths

# Each field's usual names, the preferred one first.
USUAL_NAMES = {
    "path": "path audio_filepath audio_path wav_path file_path filepath wav_filename file_name "
    "filename audio_file audio wav file",
    "id": "id utterance_id utt_id utterance utt",
    "text": "text sentence transcript transcription wrd words",
    "label": "label",
    "speaker": "speaker speaker_id spk_id client_id",
    "start": "offset start start_time",
    "duration": "duration",
    "end": "end end_time stop",
    "channel": "channel channel_selector channel_id channel_index",
}
# NeMo defines no id, start or end, so such keys may describe where a clip was cut from.
NEMO_NAMES = USUAL_NAMES | {
    "path": "audio_filepath audio_file",
    "id": "",
    "text": "text sentence transcript transcription",
    "start": "offset",
    "end": "",
}

_UNITS = {
    "s": "s|secs?|seconds?|(?:hh_)?(?:mm_)?ss(?:_ms|_msec)?",  # ELAN's ss.msec is seconds
    "ms": "ms|msecs?|millis|milliseconds?",
    "samples": "samples?",
}
_QUALIFIER = "|".join(
    [*_UNITS.values(), "time|timestamp|ts?|frames?|us|min|pos|idx|index|in|at|num|n"]
) + ("|seg|segment|utt|utterance|clip|chunk|audio|speech|turn")
_TIMES = {
    "start": "start|begin|beg|onset|offset|from|t0|tmin|xmin",
    "end": "end|stop|finish|to|until|t1|tmax|xmax",
    "duration": "duration|dur|length|len",
}


def plain_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lstrip("#").strip().lower())


def typeable(name: object) -> str:
    """`Start (s)` as start_s, which needs no quotes on a command line."""
    return re.sub(r"[\W_]+", "_", str(name).lower()).strip("_") or str(name)


def ignored_names(config: ColumnsConfig) -> set[str]:
    return set(map(typeable, as_paths(config.ignore) or []))


def find_columns(
    names: Sequence[str], config: ColumnsConfig, usual: Mapping[str, str] = USUAL_NAMES
) -> dict[str, int]:
    """Each field's position. A setting wins over a usual name, where its column is present."""
    typed = [typeable(name) for name in names]
    columns = {
        field: typed.index(typeable(name))
        for field in usual
        if (name := getattr(config, field)) is not None and typeable(name) in typed
    }
    taken = ignored_names(config) | {typed[position] for position in columns.values()}
    for field, known in usual.items():
        found = [name for name in known.split() if name in names and name not in taken]
        if found and field not in columns:
            columns[field] = names.index(found[0])
    return columns


def likely_time(name: str) -> str | None:
    """Whether a column's name suggests a start, an end or a duration. It is never acted on."""
    for field, words in _TIMES.items():
        qualifiers = f"(?:(?:{_QUALIFIER})_?){{0,3}}"
        if re.fullmatch(f"{qualifiers}(?:{words})_?{qualifiers}", typeable(name)):
            return field
    return None


def stated_unit(name: str) -> str | None:
    """The unit that ends a name such as start_ms or startMs."""
    before = "|".join([*_TIMES.values(), "time", "_"])
    for unit, words in _UNITS.items():
        if re.search(f"(?:{before})(?:{words})$", typeable(name)):
            return unit
    return None
