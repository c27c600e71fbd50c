"""The inner loops of the beam search, which numba compiles. `word_graph.py` has their graph.

An arc has a unit, which is a token or a phone. A frame has a label, which is one of the outputs.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from w2v.decoding.ngrams import END, Rows
from w2v.errors import import_extra

numba = import_extra("numba", "beam")

ROOT = 0  # the graph's node between two words
NONE = -1
ARC = np.dtype(
    [
        ("unit", "i4"),
        ("target", "i4"),
        ("word", "i4"),  # the language model's number for the word that this arc ends, or NONE
        ("lm", "f4"),  # log10, weighted as the language model is
        ("bonus", "f4"),  # nats
    ]
)
HYPOTHESIS = np.dtype(
    [
        ("score", "f4"),
        ("state", "i4"),  # the language model's
        ("node", "i4"),
        ("label", "i4"),  # of this frame
        ("parent", "i4"),  # its place among the survivors of the frame before
        ("survivor", "i4"),  # its place among this frame's, or that of the one it was merged into
        ("ends", "i4"),  # the arc by which this frame ends a word, or NONE
    ]
)
_UNFINISHED = 1e4  # the cost of ending a recording inside a word
# Language models that only Python can ask, by their `id`.
bindings: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Graph(NamedTuple):
    first_arcs: np.ndarray  # node n's arcs are those from first_arcs[n] to first_arcs[n + 1]
    arcs: np.ndarray


class Topology(NamedTuple):
    """Which label may follow which."""

    start: int  # the label before the first frame
    labels: np.ndarray  # [contexts, units]: that of a unit's first frame, or NONE if it cannot come
    contexts: np.ndarray  # [labels]: the context that each gives the next unit
    rests: np.ndarray  # [labels]: the label that fills the frames until the next unit
    repeats: bool  # a first label may last for several frames too, as in CTC


class Settings(NamedTuple):
    beam: int
    margin: float  # nats; a hypothesis that is further behind the best is dropped
    lm_weight: float
    word_score: float
    binding: int  # a key of `bindings`, whose model stands in for the n-grams' rows; 0: none


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(cache=True)(function)
    except RuntimeError:  # numba can write neither beside this file nor in the user's cache
        return numba.njit(function)


def _from_binding(binding: int, state: int, word: int) -> tuple[float, int]:
    return bindings[binding].advance(state, word)


@_compiled
def _ask_binding(binding: int, state: int, word: int) -> tuple[float, int]:
    with numba.objmode(score="float64", following="int64"):
        score, following = _from_binding(binding, state, word)
    return score, following


@_compiled
def advance(rows: Rows, binding: int, state: int, word: int) -> tuple[float, int]:
    """The word's log10 probability, and the next state: the row of the longest useful history."""
    if binding:
        return _ask_binding(binding, state, word)
    score = 0.0
    row = word + 1
    while state:
        low = rows.longer[state]
        high = rows.longer[state + 1]
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if rows.word[middle] < word else (low, middle)
        if low < rows.longer[state + 1] and rows.word[low] == word:
            row = low
            break
        score += rows.backoff[state]
        state = rows.suffix[state]
    score += rows.probability[row]
    # Any word backs off from a history that nothing extends. Doing so now lets more paths merge.
    while row and rows.longer[row] == rows.longer[row + 1]:
        score += rows.backoff[row]
        row = rows.suffix[row]
    return score, row


@_compiled
def best_path(
    emissions: np.ndarray,  # [T, labels], in nats
    survivors: np.ndarray,  # the one hypothesis to start from
    is_last: bool,  # the sentence ends with these frames
    topology: Topology,
    graph: Graph,
    rows: Rows,
    settings: Settings,
) -> tuple[np.ndarray, np.ndarray]:
    """[T] each: the winner's hypothesis, and its lead over any path with another word there."""
    lattice = []
    for emitted in emissions:
        candidates = _extended(survivors, emitted, topology, graph, rows, settings)
        survivors, merged = _pruned(candidates, settings)
        lattice.append(merged)
    scores = np.empty(len(survivors))
    for place, last in enumerate(survivors):
        scores[place] = last.score
        if is_last:
            ending, _ = advance(rows, settings.binding, last.state, END)
            scores[place] += settings.lm_weight * ending if last.node == ROOT else -_UNFINISHED
    return _traced(lattice, scores, settings)


@_compiled
def _extended(
    survivors: np.ndarray,
    emitted: np.ndarray,
    topology: Topology,
    graph: Graph,
    rows: Rows,
    settings: Settings,
) -> np.ndarray:
    """Each hypothesis goes on with its rest, with its label again, or along an arc."""
    first_arcs, arcs = graph
    most = 0
    for old in survivors:
        most += 2 + first_arcs[old.node + 1] - first_arcs[old.node]
    candidates = np.empty(most, HYPOTHESIS)
    count = 0
    floor = -np.inf
    for parent, old in enumerate(survivors):
        first = first_arcs[old.node]
        rest = topology.rests[old.label]
        context = topology.contexts[old.label]
        held = old.label if topology.repeats and old.label != rest else NONE
        for step in range(first - 2, first_arcs[old.node + 1]):
            state = old.state
            node = old.node
            ends = NONE
            if step == first - 2:
                label = rest
                score = old.score + emitted[label]
            elif step == first - 1:
                label = held
                score = old.score + emitted[label] if label != NONE else -np.inf
            else:
                arc = arcs[step]
                label = topology.labels[context, arc.unit]
                node = arc.target
                score = old.score + emitted[label] + settings.lm_weight * arc.lm + arc.bonus
                if label in (NONE, held):  # a label that is held needs a rest before it comes again
                    continue
                if arc.word != NONE:
                    ends = step
                    score += settings.word_score
                    if score > floor:  # the language model can only lower it
                        lm, state = advance(rows, settings.binding, state, arc.word)
                        score += settings.lm_weight * lm
            if score <= floor:
                continue
            floor = max(floor, score - settings.margin)
            new = candidates[count]
            new.score = score
            new.state = state
            new.node = node
            new.label = label
            new.parent = parent
            new.ends = ends
            count += 1
    return candidates[:count]


@_compiled
def _pruned(candidates: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The beam's survivors, and the candidates that merged into them, as they have one future.

    A survivor's score becomes relative to the best, and a merged one's relative to its survivor's.
    """
    best = -np.inf
    for new in candidates:
        best = max(best, new.score)
    size = 2 << int(np.log2(len(candidates)) + 1)
    table = np.full(size, NONE, np.int32)  # a hash table of groups
    leaders = np.empty(len(candidates), np.int32)  # each group's best candidate
    scores = np.empty(len(candidates), np.float32)  # and its score
    count = 0
    for number, new in enumerate(candidates):
        new.survivor = NONE
        if new.score < best - settings.margin:
            continue
        slot = (new.state * 0x9E3779B1 + new.node * 0x85EBCA77 + new.label * 0x27D4EB2F) >> 12
        group = table[slot & (size - 1)]
        while group != NONE:
            old = candidates[leaders[group]]
            if old.state == new.state and old.node == new.node and old.label == new.label:
                break
            slot += 1
            group = table[slot & (size - 1)]
        if group == NONE:
            group = table[slot & (size - 1)] = count
            scores[group] = -np.inf
            count += 1
        if new.score > scores[group]:
            leaders[group] = number
            scores[group] = new.score
        new.survivor = group

    floor = -np.inf
    if count > settings.beam:
        floor = np.partition(scores[:count], count - settings.beam)[count - settings.beam]
    survivors = np.empty(min(count, settings.beam), HYPOTHESIS)
    places = np.full(count, NONE, np.int32)
    kept = 0
    # The best comes first, so that the next frame's floor is high from the start.
    for is_best in (True, False):
        for group in range(count):
            is_due = scores[group] >= floor and (scores[group] == best) == is_best
            if is_due and kept < len(survivors):
                survivors[kept] = candidates[leaders[group]]
                survivors[kept].score -= best
                places[group] = kept
                kept += 1
    merged = 0
    for new in candidates:
        if new.survivor != NONE and places[new.survivor] != NONE:
            new.score -= scores[new.survivor]
            new.survivor = places[new.survivor]
            candidates[merged] = new
            merged += 1
    return survivors, candidates[:merged].copy()


@_compiled
def _traced(
    lattice: list[np.ndarray], scores: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Backwards, each survivor learns the best score of a path through it, and that path's word.

    It also learns the best score with any other word, as words that begin alike share survivors.
    """
    path = np.empty(len(lattice), HYPOTHESIS)
    leads = np.full(len(lattice), settings.margin, np.float32)
    place = scores.argmax()
    later = np.empty((len(scores), 3))  # the best score, its word, and the best with another word
    later[:, 0], later[:, 1], later[:, 2] = scores, NONE, -np.inf
    for frame in range(len(lattice) - 1, -1, -1):
        for best, word, other in later:
            rival = other if word == later[place, 1] else best
            leads[frame] = min(leads[frame], later[place, 0] - rival)
        earlier = np.full((len(lattice[frame - 1]) if frame else 1, 3), -np.inf)
        for step in lattice[frame]:
            best, word, other = later[step.survivor]
            if step.ends != NONE:
                word, other = step.ends, -np.inf
            best += step.score
            known = earlier[step.parent]
            known[2] = max(known[2], other + step.score)
            if word != known[1]:
                known[2] = max(known[2], min(known[0], best))
            if best > known[0]:
                known[0], known[1] = best, word
            if step.survivor == place and step.score == 0:
                path[frame] = step
        place = path[frame].parent
        later = earlier
    return path, leads
