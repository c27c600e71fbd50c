"""ABX on triphones: how often x is nearer to b, which has another phone, than to a, which does not.

All three have the same neighbouring phones, which are their context, and a and b have the same
speaker. A cell is all the triples of one context, two phones, and the speakers of a and x. The
definitions are those of the ZeroSpeech challenge, but every triple counts, and none is sampled.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.ops.dtw import dtw
from w2v.utils.process import heartbeat

_STRIP_ITEMS = 32  # are compared with the rest of their context in one matrix product
_VALUES_AT_ONCE = 1 << 23  # these two bound the memory
_WARPED_AT_ONCE = 1 << 20


class Triphone(NamedTuple):
    context: tuple[str, str]
    phone: str
    speaker: str


def count_cells(triphones: Iterable[Triphone]) -> dict[str, int]:
    sizes = Counter(triphones)
    phones = Counter((one.context, one.speaker) for one in sizes)
    speakers = Counter((one.context, one.phone) for one in sizes)
    rivals = {one: phones[one.context, one.speaker] - 1 for one in sizes}
    return {
        "abx_across": sum(rivals[one] * (speakers[one.context, one.phone] - 1) for one in sizes),
        "abx_within": sum(rivals[one] for one, size in sizes.items() if size > 1),
    }


def abx_errors(items: Sequence[tuple[Triphone, Tensor]]) -> dict[str, float]:
    """In per cent, or nan where there is no cell. Each item comes with its frames [T, C]."""
    phones = np.unique([triphone.phone for triphone, _ in items], return_inverse=True)[1]
    speakers = np.unique([triphone.speaker for triphone, _ in items], return_inverse=True)[1]
    by_context = defaultdict(list)
    for number in sorted(range(len(items)), key=lambda number: len(items[number][1])):
        by_context[items[number][0].context].append(number)
    groups = [group for group in by_context.values() if len(group) > 2]  # a triple needs three
    tables = _distances([[items[number][1] for number in group] for group in groups])
    compared = [
        _compare(table, phones[group], speakers[group])
        for group, table in zip(groups, tables, strict=True)
    ]
    keys = np.concatenate([np.empty((0, 3), int), *(keys for keys, _ in compared)])
    sums = np.concatenate([np.empty((0, 2, 2)), *(sums for _, sums in compared)])
    return {"abx_across": _average(keys, sums[:, 0]), "abx_within": _average(keys, sums[:, 1])}


def _distances(groups: list[list[Tensor]]) -> list[Tensor]:
    """For each group of N items, shortest first, the distances [N, N] between them."""
    sizes = [len(group) ** 2 for group in groups]
    flat = torch.zeros(sum(sizes), device=groups[0][0].device if groups else None)
    # Most contexts are tiny, so the pairs of many are warped together.
    waiting: list[tuple[Tensor, np.ndarray]] = []
    values = 0
    for group, first_cell in zip(groups, np.cumsum([0, *sizes]), strict=False):
        for angles, pairs in _strips(group):
            waiting.append((angles, pairs + np.array([[first_cell], [values], [0], [0], [0]])))
            values += len(angles)
            if values >= _VALUES_AT_ONCE:
                _warp(waiting, flat)
                waiting = []
                values = 0
    if waiting:
        _warp(waiting, flat)
    upper = (
        part.view(len(group), -1) for group, part in zip(groups, flat.split(sizes), strict=True)
    )
    return [table + table.T for table in upper]


def _strips(items: list[Tensor]) -> Iterator[tuple[Tensor, np.ndarray]]:
    """The angles between the frames of a few items and of all later ones, flattened, and the pairs.

    The pairs are [5, N]: each one's cell in the table of distances, where its angles begin, the
    step between their rows, and its numbers of rows and of columns.
    """
    frames = F.normalize(torch.cat(items), dim=1)
    lengths = np.array([len(item) for item in items])
    edges = np.cumsum([0, *lengths])
    for first in range(0, len(items) - 1, _STRIP_ITEMS):
        last = min(first + _STRIP_ITEMS, len(items))
        later = frames[edges[first] :]
        angles = (frames[edges[first] : edges[last]] @ later.T).clamp_(-1, 1).acos_() / torch.pi
        i, j = first + np.array(np.triu_indices(last - first, 1, len(items) - first))
        step = np.full_like(i, len(later))
        corner = (edges[i] - edges[first]) * step + edges[j] - edges[first]
        yield angles.flatten(), np.stack([i * len(items) + j, corner, step, lengths[i], lengths[j]])


def _warp(strips: list[tuple[Tensor, np.ndarray]], distances: Tensor) -> None:
    angles = torch.cat([angles for angles, _ in strips])
    pairs = np.concatenate([pairs for _, pairs in strips], axis=1)
    # Pairs of like shapes share a batch, so that little of it is padding.
    shapes = np.rint(4 * np.log2(pairs[3:])) // [[2], [1]]
    kinds = shapes[0] * 100 + shapes[1]
    for kind in np.unique(kinds):
        alike = pairs[:, kinds == kind]
        height, width = alike[3:].max(1).tolist()
        for batch in distances.new_tensor(alike, dtype=torch.long).split(
            1 + _WARPED_AT_ONCE // (height * width), dim=1
        ):
            cell, corner, step, rows, columns = batch
            down = corner + step * torch.arange(height, device=step.device)[:, None]
            places = down[:, None] + torch.arange(width, device=step.device)[:, None]
            distances[cell] = dtw(angles.take(places.clamp_(max=len(angles) - 1)), rows, columns)
    heartbeat()


def _compare(
    distances: Tensor, phones: np.ndarray, speakers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of a and b in one context, its keys [N, 3] and its sums over x [N, 2, 2].

    The keys are the two phones and the speaker. The sums are across speakers, then within, and
    each is of the errors and of all triples. A triple's weight is one over the size of its cell.
    """
    same_phone = phones[:, None] == phones
    same_speaker = speakers[:, None] == speakers
    sizes = (same_phone & same_speaker).sum(1)
    across = (same_phone & ~same_speaker) / sizes
    within = (same_phone & same_speaker & ~np.eye(len(phones), dtype=bool)) / (sizes - 1).clip(1)
    weights = distances.new_tensor(np.stack([across, within], axis=1))  # [a, 2, x]
    a, b = np.nonzero(same_speaker & ~same_phone)
    sums = []
    both = distances.new_tensor(np.stack([a, b]), dtype=torch.long)
    for some_a, some_b in both.split(1 + _WARPED_AT_ONCE // len(phones), dim=1):
        signs = (distances[some_a] - distances[some_b]).sign_()  # a tie is half an error
        total = weights.sum(2)[some_a]
        errors = ((weights[some_a] * signs[:, None]).sum(2) + total) / 2
        sums.append(torch.stack([errors, total], dim=2))
    keys = np.stack([phones[a], phones[b], speakers[a]], axis=1)
    return keys, torch.cat(sums).cpu().numpy() / (sizes[a] * sizes[b])[:, None, None]


def _average(keys: np.ndarray, sums: np.ndarray) -> float:
    """Over contexts and speakers of x, then over speakers of a, then over pairs of phones."""
    counts = sums[:, 1] > 0
    if not counts.any():
        return np.nan
    base = keys.max() + 1
    cases, case_of = np.unique(keys[counts] @ [base**2, base, 1], return_inverse=True)
    errors, cells = (np.bincount(case_of, column) for column in sums[counts].T)
    _, pair_of = np.unique(cases // base, return_inverse=True)
    return 100 * float(np.mean(np.bincount(pair_of, errors / cells) / np.bincount(pair_of)))
