"""Finding the stored features of a corpus's utterances, and never another recording's."""

import logging
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from w2v.data.batch import Example
from w2v.data.stores.identity import audio_digests, reproduces
from w2v.data.stores.readers import Entry, ExtractedFeatures
from w2v.data.utterance import Utterance
from w2v.utils.files import escaped_as_in_v1
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import counted
from w2v.utils.places import file_stamp

logger = logging.getLogger(__name__)

Compute = Callable[[Example], np.ndarray]
Pair = tuple[Utterance, Entry]
_CHECKED_PER_MOVE = 16


def match_by_audio(stored: ExtractedFeatures, utterances: list[Utterance]) -> dict[str, Entry]:
    """By source, the entries that reading will find. Only files that may differ are decoded."""
    if not stored.by_audio:
        return {}
    stamped = {(entry["stamp"], entry["source"]): entry for entry in stored.by_audio.values()}
    found = {}
    unsure = []
    for utterance in utterances:
        heartbeat()
        if entry := stamped.get((file_stamp(utterance.path) or "", utterance.source)):
            found[utterance.source] = entry
        else:
            unsure.append(utterance)
    for utterance, digest in audio_digests(unsure):
        if digest in stored.by_audio:
            found[utterance.source] = stored.by_audio[digest]
    return found


def candidates_by_name(stored: ExtractedFeatures, utterances: list[Utterance]) -> list[Pair]:
    """Among version 1 entries, which record no audio: the same source, or else the same id."""
    entries = [entry for entry in stored.entries if not entry.get("audio")]
    by_source = {escaped_as_in_v1(entry["source"]): entry for entry in entries}
    by_id: dict[str, Entry | None] = {}  # None where it is not unique
    for entry in entries:
        name = escaped_as_in_v1(entry["id"])
        by_id[name] = None if name in by_id else entry
    pairs = []
    for utterance in utterances if entries else []:
        own = by_source.get(escaped_as_in_v1(utterance.source))
        if found := own or by_id.get(escaped_as_in_v1(utterance.id)):
            pairs.append((utterance, found))
    return pairs


def confirmed(stored: ExtractedFeatures, pairs: list[Pair], compute: Compute) -> dict[str, Entry]:
    """By source, those of `candidates_by_name` that can be trusted.

    Audio that lies where it did, and is older than its features, is. The rest is grouped by how
    its path changed, and a group is trusted if the encoder gives a sample of it again.
    """
    found = {}
    moves: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    for utterance, entry in pairs:
        heartbeat()
        move = _move(escaped_as_in_v1(entry["source"]), escaped_as_in_v1(utterance.source))
        if move == ("", "") and not stored.predates(entry, utterance):
            found[utterance.source] = entry
        else:
            moves[move].append((utterance, entry))
    unchecked = len(found)
    precision = stored.description["precision"]
    for group in moves.values():
        sample = group[:: -(-len(group) // _CHECKED_PER_MOVE)]
        if all(reproduces(compute, [(u, stored.load(entry))], precision) for u, entry in sample):
            found |= {utterance.source: entry for utterance, entry in group}
            unchecked += len(group) - len(sample)
    if unchecked:
        logger.info(
            f"{stored.folder} is of version 1, which does not record the audio. "
            f"{counted(unchecked, 'utterance')} matched by path and date, or by a sample of "
            "others. If any of their files was replaced, extract to a new folder."
        )
    return found


def _move(before: str, now: str) -> tuple[str, str]:
    """The two paths without the ending that they share."""
    while before and before[-1:] == now[-1:]:
        before = before[:-1]
        now = now[:-1]
    return before, now
