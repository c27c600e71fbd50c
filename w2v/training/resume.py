"""Whether a run may continue, and if not, what differs."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from w2v.checkpoints.native import Checkpoint
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.utterance import Utterance
from w2v.errors import W2VError, require
from w2v.models.asr.recogniser import AUTO
from w2v.recipes.finetuning import FITTED
from w2v.registry import MODELS, TASKS
from w2v.tasks.base import Vocabulary
from w2v.training.config import TrainConfig
from w2v.utils import places
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import counted
from w2v.utils.settings import changes, deciding_values, flatten, set_nested

logger = logging.getLogger(__name__)

ADVICE = (
    "Undo that to resume. To carry the weights into a new run, give a new run_dir= and "
    "init_from= this one."
)


def keep_stored_defaults(
    settings: dict[str, Any], defaults: dict[str, Any], stored: Checkpoint
) -> None:
    """Where a run left a setting to its default and still does, it keeps the value that it had.

    A setting that is newer than the run takes its dataclass's default, which is how it behaved.
    """
    if stored.optimizer is None:
        return  # a model and no run, which the run's folder will refuse
    before = flatten(stored.config)
    for key in FITTED if before.get("task.scale_to_labels") else ():
        if key in defaults["keys"]:
            set_nested(settings, key, before[key])
    if settings["task"].get("layer") == AUTO and "task.layer" in before:
        settings["task"]["layer"] = before["task.layer"]
    presets = stored.defaults["presets"]
    if presets and any(presets.get(group) != name for group, name in defaults["presets"].items()):
        return  # other presets were chosen, which `check_recipe` will weigh
    now = flatten(settings)
    before = _stored_settings(stored)
    newer = before.keys() - flatten(stored.config).keys()
    for key in [*stored.defaults["keys"], *sorted(newer)]:
        if key in defaults["keys"] and key in before and before[key] != now[key]:
            logger.info(f"This run keeps its {key}={before[key]}; the default is {now[key]}.")
            set_nested(settings, key, before[key])


def _stored_settings(stored: Checkpoint) -> dict[str, Any]:
    """Through the dataclasses, so that settings added since the run began have their defaults."""
    for registry in (MODELS, TASKS):
        registry.find(stored.config[registry.kind]["name"], stored.plugins)
    return flatten(TrainConfig.from_dict(stored.config).to_dict())


def check_recipe(stored: Checkpoint, config: TrainConfig) -> None:
    before = _stored_settings(stored)
    if changed := changes(before, deciding_values(config)):
        raise W2VError(f"{config.run_dir} holds a different run: {'; '.join(changed)}. {ADVICE}")
    if config.init_from not in (None, before["init_from"]):
        logger.warning(f"this run has begun, so it does not start from {config.init_from}.")


def check_vocabulary(before: Vocabulary, now: Vocabulary) -> None:
    same_text = before.get("digest") == now.get("digest")
    what = "tokens, lexicon or graph" if same_text else "transcripts"
    require(is_same(before, now), f"The {what} have changed since the run began. {ADVICE}")


def is_same(before: Any, now: Any) -> bool:
    """Of plain values, but for rounding: another Python or machine may sum floats otherwise."""
    if before == now:
        return True
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(is_same(before[key], now[key]) for key in now)
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(is_same, before, now))
    are_floats = isinstance(before, float) and isinstance(now, float)
    return are_floats and math.isclose(before, now, abs_tol=1e-12)


def reconcile(name: str, before: CorpusIndex, now: CorpusIndex, trusted: bool) -> CorpusIndex:
    """The index to resume with: the run's own rows and lengths, with today's paths and text.

    Files that broke, vanished or were mended must not stop a requeued job, so the run keeps its
    plan, and rejects what it can no longer read. Any other change is refused, unless the stored
    index is `trusted`. Such an index also keeps its transcripts.
    """
    rows_now = _matching_rows(before, now)  # for each of `before`; -1 if it is not listed
    listed = rows_now >= 0
    was_usable = before.samples != UNUSABLE
    is_usable = listed & (now.samples[rows_now] != UNUSABLE)
    relocate = _relocation(before, now, rows_now)

    exists = functools.cache(places.exists)  # a shard is asked for by each of its rows
    # A damaged shard lists only some of its rows.
    was_damaged = {relocate(row) for row in before.damaged_shards()}
    is_damaged = {now[row].path for row in now.damaged_shards()}

    added = np.setdiff1d(np.flatnonzero(now.samples != UNUSABLE), rows_now).tolist()
    added = [row for row in added if now[row].path not in was_damaged]
    resized = np.flatnonzero(was_usable & is_usable & (before.samples != now.samples[rows_now]))
    unlisted = np.flatnonzero(was_usable & ~listed)
    removed = [row for row in unlisted if exists(path := relocate(row)) and path not in is_damaged]
    refusals = [
        f"{len(rows)} {what}, such as {index[rows[0]].where}"
        for what, index, rows in (
            ("added", now, added),
            ("of another length", now, rows_now[resized.astype(int)].tolist()),
            ("no longer listed", before, removed),
        )
        if rows
    ]
    if refusals and not trusted:
        raise W2VError(f"The corpus in {name}= has changed: {'; '.join(refusals)}. {ADVICE}")

    def refreshed(row: int) -> Utterance:
        heartbeat()
        if not listed[row]:
            return before[row]._replace(path=relocate(row))
        today = now[rows_now[row]]
        # A file that is missing has the first path that was tried, which may not be its place.
        path = today.path if is_usable[row] or exists(today.path) else relocate(row)
        if today.member and not is_usable[row]:  # neither its text nor its place can be trusted
            return before[row]._replace(path=path)
        text = before[row].text if trusted else today.text
        return before[row]._replace(path=path, text=text, member=today.member)

    index = before.with_utterances(map(refreshed, range(len(before))))
    if trusted:
        logger.info(f"This run keeps its own index of {name}=, as it was when the run began.")
        return index
    lost = np.flatnonzero(was_usable & ~is_usable)
    if len(lost):
        what = f"{counted(len(lost), 'utterance')} went missing or bad, such as "
        what += index[lost[0]].where
    else:
        what = "only its order or its unusable files differ"
    logger.info(f"The corpus in {name}= has changed: {what}. The run keeps its plan.")
    mended = np.count_nonzero(now.samples != UNUSABLE) - np.count_nonzero(was_usable & is_usable)
    if mended > 0:
        logger.info(
            f"{counted(int(mended), 'utterance')} that can be read now will stay out of it. For "
            "those, give a new run_dir= and init_from= this one."
        )
    return index


def _matching_rows(before: CorpusIndex, now: CorpusIndex) -> np.ndarray:
    """By id: within the same corpus if it is there, as two corpora may share ids."""
    anywhere = _nth_equal(before.keys, now.keys)
    within = _nth_equal(before.keys + before.corpus, now.keys + now.corpus)
    return np.where(within >= 0, within, np.where(np.isin(anywhere, within), -1, anywhere))


def _nth_equal(wanted: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For the nth row of `wanted` with some key, the nth row of `keys` with it, or -1."""
    own_order = np.argsort(wanted, kind="stable")
    order = np.argsort(keys, kind="stable")
    ordered = wanted[own_order]
    nth = np.arange(len(wanted)) - np.searchsorted(ordered, ordered)
    positions = np.searchsorted(keys[order], ordered) + nth
    candidates = order[positions.clip(max=len(keys) - 1)]
    rows = np.empty(len(wanted), np.int64)
    rows[own_order] = np.where(
        (positions < len(keys)) & (keys[candidates] == ordered), candidates, -1
    )
    return rows


def _relocation(
    before: CorpusIndex, now: CorpusIndex, rows_now: np.ndarray
) -> Callable[[int | np.integer], str]:
    """Where a row of `before` would be today, going by how one row of its corpus has moved."""
    found = np.flatnonzero((rows_now >= 0) & (now.samples[rows_now] != UNUSABLE))
    corpora, first = np.unique(before.corpus[found], return_index=True)
    moves = {}
    for corpus, row in zip(corpora.tolist(), found[first], strict=True):
        old = before[row].path.split("/")
        new = now[rows_now[row]].path.split("/")
        while len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
            old.pop()
            new.pop()
        moves[corpus] = "/".join(old), "/".join(new)

    def relocate(row: int | np.integer) -> str:
        path = before[row].path
        old, new = moves.get(int(before.corpus[row]), ("", ""))
        return new + path.removeprefix(old) if f"{path}/".startswith(f"{old}/") else path

    return relocate
