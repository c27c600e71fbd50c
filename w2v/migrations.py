"""Bringing what earlier releases stored to today's form as it is read. The files stay as they are.

No other module knows that an older version existed. Each function takes the plain values of one
stored format, of any version, and returns those of the newest.
"""

import copy
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Stored = dict[str, Any]

# A version 1 run does not say which settings it left to their defaults. These are the ones whose
# defaults have changed since, so it keeps its own values unless they are given.
CHANGED_SINCE_V1 = [
    "loader.prefetch",
    "model.dropout",
    "model.dropout_attention",
    "model.dropout_inputs",
    "optim.lr",
    "optim.min_lr",
    "optim.warmup_init_lr",
    "task.mask_share",
    "trainer.batch_seconds",
    "trainer.max_updates",
    "trainer.micro_batch_seconds",
]
REMOVED_SETTINGS = ["loader.align_crops", "loader.compute_order"]
_V1_WAV2VEC_HEADS = ("model.step_weight", "model.step_bias", "model.target_aggregator")
_V1_MASKED_HEADS = ("model.predictor", "model.quantizer", "model.target_projection")
# Version 1 lower-cased as str.lower does, which leaves a combining dot after the i of a dotted I.
_V1_NORMALISATION = {"steps": ["case"], "kept": "\u0307"}
_INDEX_BLOCK_ROWS = 32
_FEATURE_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}  # of the features' norm
_FEATURES_TRIED = 5  # one match is enough, but some audio may have been edited


# Checkpoints


def migrate_checkpoint(stored: Stored) -> Stored:
    """Version 2 lacks only keys of version 3 whose defaults mean what it did."""
    if stored["version"] == 1:
        stored = _checkpoint_from_v1(stored)
    if stored["version"] < 4:
        stored = _checkpoint_from_v3(stored)
    return stored


def _checkpoint_from_v1(old: Stored) -> Stored:
    """The pre-training heads were part of the encoder, and now belong to the task."""
    heads = _V1_WAV2VEC_HEADS if old["config"]["model"]["name"] == "wav2vec" else _V1_MASKED_HEADS
    moved = {name: name.removeprefix("model.") for name in old["weights"] if name.startswith(heads)}
    weights = {moved.get(name, name): weight for name, weight in old["weights"].items()}
    # A recogniser never used those heads, but `init_from` can still go on with them.
    is_recogniser = any(name.startswith("readout.") for name in weights)
    unused = {name: weights.pop(name) for name in moved.values()} if is_recogniser else {}

    state = _named_moments(old["optimizer"]["groups"], old["weights"])
    state = {moved.get(name, name): moments for name, moments in state.items()}
    return old | {
        "weights": weights,
        "unused_weights": unused,
        "optimizer": {
            "steps": old["optimizer"]["steps"],
            "state": {name: moments for name, moments in state.items() if name in weights},
        },
        "defaults": {"keys": CHANGED_SINCE_V1, "presets": None},
        "first_version": 1,
    }


def _named_moments(groups: Stored, weights: Stored) -> Stored:
    """Version 1 listed each group's moments in the order of its weights; a frozen one had none."""
    state = {}
    for group, stored in groups.items():
        names = [name for name in weights if name.startswith("model.") == (group == "model")]
        if stored["moments"][0]:
            for name, *moments in zip(names, *stored["moments"], strict=True):
                state[name] = {"steps": stored["steps"], "moments": moments}
    return state


def _checkpoint_from_v3(old: Stored) -> Stored:
    new = dict(old)
    new["config"] = config = copy.deepcopy(old["config"])
    for key in REMOVED_SETTINGS:
        group, name = key.split(".")
        config.get(group, {}).pop(name, None)

    # Earlier releases guessed at some lists that are now refused, and such a run must still resume.
    new["falls_back_on_index"] = True
    # The first release read some lists and lexicons otherwise, so a new scan cannot show whether
    # the corpus of one of its runs has changed.
    new["trusts_index"] = new.pop("first_version", None) == 1

    # A run that does not say which model w2v chose for it is from when there was one default.
    defaults = {"keys": [], "presets": None, "model": "wav2vec_tiny"} | old.get("defaults", {})
    new["defaults"] = defaults | {"presets": dict(defaults["presets"] or {})}

    # Earlier releases trained on all of data=, whatever else it was used for.
    config |= {"allow_overlap": True, "split": "all"}
    config["tier"] = "none"  # they read no ELAN or Praat file that lay among the audio
    new["defaults"]["keys"] = [*defaults["keys"], "allow_overlap", "split", "tier"]

    if config["task"].get("name") in ("ctc", "lfmmi"):
        new["defaults"]["presets"].setdefault("recipe", "basic")
        new["vocabulary"] = {"normalisation": _V1_NORMALISATION} | old["vocabulary"]
        new["kept_head"] = new["vocabulary"].pop("known_share", None) is not None
        if not config["task"].get("recipe"):
            # Such a CTC run's vocabulary left out validation's text, so it cannot be rebuilt.
            is_ctc = config["task"]["name"] == "ctc"
            new["trusts_index"] |= is_ctc and "valid" in (old.get("corpus") or {})
            # It also ranked its checkpoints by the WER alone.
            if "cer" in (best := old.get("ranking", {}).get("best") or {}):
                new["best_loss"] = best["wer"] / 4 + best["cer"] + 1e-3 * best["loss"]

    # The groups whose preset w2v chose, and so must choose again on a resume.
    recipe = new["defaults"]["presets"].get("recipe")
    new["defaults"]["chosen"] = ["recipe"] if recipe == "basic" else [] if recipe else ["task"]
    return new


# Corpus indexes


def migrate_index(stored: Stored) -> Stored:
    """`stored["columns"]` holds arrays. Version 1 has each row's JSON as it is, and its end."""
    if stored["version"] > 1:
        return stored
    columns = stored["columns"]
    edges = [0, *columns["ends"].tolist()]
    lines = (columns["records"][start:end].tobytes() for start, end in itertools.pairwise(edges))
    starts = np.arange(0, len(edges) - 1, _INDEX_BLOCK_ROWS)
    blocks = [zlib.compress(b"\n".join(itertools.islice(lines, _INDEX_BLOCK_ROWS))) for _ in starts]
    in_blocks = {
        "records": np.frombuffer(bytearray().join(blocks), np.uint8),
        "ends": np.cumsum([len(block) for block in blocks], dtype=np.int64),
        "block_starts": starts,
        "block_shards": np.full(len(starts), -1, np.int32),
        "block_groups": np.full(len(starts), -1, np.int32),
    }
    return stored | {"columns": columns | in_blocks, "about": "{}"}


def earlier_id(name: str) -> str:
    """Up to release 0.2.0, the id of a segment that starts at 0 left out its start."""
    return re.sub(r"-00000000(?=(-[^/-]*)?$)", "", name, count=1)  # a channel may follow


# Feature folders


class FeatureTools(NamedTuple):
    """What it takes to check stored features against an encoder and a corpus."""

    weights: str  # the encoder's digest
    utterances: Iterable[Any]  # the corpus
    utterance_at: Callable[[str, str], Any]  # from an id and a path
    compute: Callable[[Any], np.ndarray | None]  # an utterance's features; None if unreadable
    load: Callable[[Stored], np.ndarray | None]  # an entry's features; None if they are damaged
    file_of: Callable[[Stored], Path]  # the file that holds an entry's features
    identify: Callable[[list[Any]], Iterable[Stored]]  # each utterance's source, audio and stamp


def migrate_feature_entry(entry: Stored) -> Stored:
    """Version 1 does not record the audio. It has no revisions, and a success outranks a reject."""
    return {"audio": "", "stamp": "", "revision": 0 if "place" in entry else -1} | entry


def migrate_features(
    description: Stored, entries: list[Stored], tools: FeatureTools
) -> tuple[Stored, list[Stored]]:
    """The description and the entries, which all have features, as version 2 would have them.

    The digest of version 1 covered heads that are no part of an encoder, so the encoder counts as
    the same if it gives some of the features again. An entry gets the digest of today's audio if
    its file has not been written since, or else if that audio gives the same features.
    """
    if description["version"] > 1:
        return description, entries
    by_source = {_escaped(utterance.source): utterance for utterance in tools.utterances}
    by_id = {_escaped(utterance.id): utterance for utterance in by_source.values()}
    by_id = {earlier_id(name): utterance for name, utterance in by_id.items()} | by_id

    def utterance_of(entry: Stored) -> Any:
        if utterance := by_source.get(_escaped(entry["source"])):
            return utterance
        if os.path.exists(entry["source"]):
            return tools.utterance_at(entry["id"], entry["source"])
        return by_id.get(_escaped(entry["id"]))  # the corpus has moved

    def is_reproduced(entry: Stored, utterance: Any) -> bool | None:
        stored = tools.load(entry)
        computed = tools.compute(utterance)
        if stored is None or computed is None:
            return None
        stored = stored[:, : computed.shape[1]].astype(np.float64)  # without any appended log-mel
        limit = _FEATURE_TOLERANCES[description["precision"]] * np.linalg.norm(stored)
        return stored.shape == computed.shape and bool(np.linalg.norm(computed - stored) <= limit)

    def is_untouched(entry: Stored, utterance: Any) -> bool:
        has_moved = _escaped(entry["source"]) != _escaped(utterance.source)
        if has_moved or not os.path.exists(utterance.path):
            return False
        return os.path.getmtime(utterance.path) <= os.path.getmtime(tools.file_of(entry))

    pairs = [(entry, utterance) for entry in entries if (utterance := utterance_of(entry))]
    pairs.sort(key=lambda pair: int(pair[0]["frames"]))  # the shortest are the quickest to try
    verdicts = (verdict for pair in pairs if (verdict := is_reproduced(*pair)) is not None)
    if entries and not any(itertools.islice(verdicts, _FEATURES_TRIED)):
        return description, entries

    confirmed = {
        entry["name"]: utterance
        for entry, utterance in pairs
        if not entry["audio"] and _escaped(entry["id"]) in by_id
        if is_untouched(entry, utterance) or is_reproduced(entry, utterance)
    }
    identities = dict(zip(confirmed, tools.identify(list(confirmed.values())), strict=True))
    entries = [entry | identities.get(entry["name"], {}) for entry in entries]
    return description | {"weights": tools.weights}, entries


def _escaped(text: str) -> str:
    """How version 1 wrote a cell of its table. Doing it twice is the same as doing it once."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


# Folders of units


def migrate_units(description: Stored) -> Stored:
    """Release 0.2.0 stored no settings, and no record of the .km files that it wrote."""
    return {"settings": {}, "owns_km_files": "settings" not in description} | description


# Prepared corpora


def migrate_prepared(description: Stored, journal: Path, rows: np.ndarray) -> Stored | None:
    """None if the corpus has lost utterances. `rows` has a hash of each one's id and length.

    Version 1 recorded nothing else of its corpus, so its shards are all converted again.
    """
    if description["version"] > 1:
        return description
    try:
        held = np.load(journal / f"{description['corpus']}.rows")
    except (OSError, ValueError, EOFError):
        return None
    if not np.isin(held, rows).all():
        return None
    about_corpus = ("format", "version", "corpus", "corpus_before", "first_part", "parts")
    settings = {key: value for key, value in description.items() if key not in about_corpus}
    return {"format": description["format"], "version": 2, "settings": settings}
