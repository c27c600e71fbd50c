"""Each score against slow loops that share nothing with it, or against a known answer."""

import itertools
import math
from collections import defaultdict
from statistics import mean

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from w2v.evaluation import abx, scores
from w2v.evaluation.abx import Triphone, abx_errors, count_cells
from w2v.evaluation.ctc_probe import probe_cer
from w2v.evaluation.sample import Stretch, cut
from w2v.evaluation.scores import best_layer, word_map
from w2v.ops.dtw import dtw, dtw_plain
from w2v.ops.rank import rank_me


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (6, 1), (7, 9), (9, 4)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_batched_warping_equals_the_reference(shape, has_ties):
    costs = torch.randint(3, (*shape, 30)) / 2 if has_ties else torch.rand(*shape, 30)
    rows, columns = (1 + torch.randint(size, (30,)) for size in shape)
    expected = [dtw_plain(costs[: rows[n], : columns[n], n]) for n in range(30)]
    assert dtw(costs, rows, columns).tolist() == pytest.approx(expected, abs=1e-6)


def test_a_warped_cost_is_divided_by_its_paths_length_and_a_tie_goes_to_the_diagonal():
    assert dtw_plain(torch.tensor([[1.0, 0.0], [0.0, 1.0]])) == 1
    assert dtw_plain(torch.tensor([[1.0, 0.0, 1.0], [1.0, 1.0, 0.5]])) == 0.5


def cells_by_loops(items, within):
    """By the two phones, the speaker of a and b, and the rest of the cell: its triples' errors."""
    frames = [F.normalize(x.double(), dim=1) for _, x in items]
    distance = [[dtw_plain((x @ y.T).clamp(-1, 1).acos()) for y in frames] for x in frames]
    cells = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for i, j, k in itertools.permutations(range(len(items)), 3):
        a, b, x = (items[number][0] for number in (i, j, k))
        is_triple = a.context == b.context == x.context and a.phone == x.phone != b.phone
        if is_triple and a.speaker == b.speaker and (x.speaker == a.speaker) == within:
            error = distance[k][i] > distance[k][j]
            cells[a.phone, b.phone][a.speaker][a.context, x.speaker].append(error)
    return [[list(cell.values()) for cell in pair.values()] for pair in cells.values()]


@pytest.mark.parametrize("in_small_parts", [False, True])
def test_abx_equals_loops_over_every_triple(monkeypatch, in_small_parts):
    if in_small_parts:
        monkeypatch.setattr(abx, "_STRIP_ITEMS", 3)
        monkeypatch.setattr(abx, "_VALUES_AT_ONCE", 2000)
        monkeypatch.setattr(abx, "_WARPED_AT_ONCE", 50)
    rng = np.random.default_rng(0)
    items = []
    for left, phone, speaker in rng.choice(list("abc"), (40, 3), p=[0.5, 0.3, 0.2]).tolist():
        frames = torch.randn(rng.integers(1, 6), 4) + torch.eye(4)["abc".index(phone)]
        items.append((Triphone((left, "t"), phone, speaker), frames))
    errors = abx_errors(items)
    counts = count_cells(triphone for triphone, _ in items)
    for name, within in ("abx_across", False), ("abx_within", True):
        pairs = cells_by_loops(items, within)
        expected = mean(mean(mean(map(mean, cells)) for cells in pair) for pair in pairs)
        assert errors[name] == pytest.approx(100 * expected)
        assert counts[name] == sum(len(cells) for pair in pairs for cells in pair)


def test_abx_is_at_chance_for_constant_features_and_has_no_value_without_a_cell():
    items = [(Triphone(("s", "t"), phone, "one"), torch.eye(1, 3)) for phone in "aab"]
    errors = abx_errors(items)
    assert errors["abx_within"] == 50
    assert math.isnan(errors["abx_across"])
    assert all(map(math.isnan, abx_errors([]).values()))


@pytest.mark.parametrize(
    ("start", "end", "frames"),
    [(0.01, 0.07, [0, 1, 2, 3]), (0.02, 0.06, [1, 2]), (0.035, 0.04, [2]), (0.2, 0.3, [4])],
)
def test_a_stretch_takes_the_frames_whose_middle_it_holds(start, end, frames):
    labelled = [("read", Stretch(7, start, end)), ("unread", Stretch(8, start, end))]
    [(_, taken)] = cut(labelled, {7: torch.arange(5)}, 320)
    assert taken.tolist() == frames


def test_word_retrieval_equals_loops(monkeypatch):
    monkeypatch.setattr(scores, "_SIMILARITIES_AT_ONCE", 40)
    words = [(word, torch.randn(3, 4) + ord(word) % 2) for word in "aaaaaabbbccdd"]
    vectors = [frames.mean(0) for _, frames in words]
    precisions = []
    for query, (word, _) in enumerate(words):
        others = [number for number in range(len(words)) if number != query]
        others.sort(key=lambda number: -F.cosine_similarity(vectors[query], vectors[number], 0))
        ranks = [rank for rank, number in enumerate(others, 1) if words[number][0] == word]
        total = sum(hits / rank for hits, rank in enumerate(ranks, 1) if rank <= 5)
        precisions.append(total / len(ranks))
    heard_once = ("e", torch.randn(3, 4))
    assert word_map([*words, heard_once]) == pytest.approx(100 * mean(precisions))


def test_rank_follows_the_singular_values():
    frames = torch.randn(500, 16) * torch.logspace(0, -3, 16) + 1
    shares = F.normalize(torch.linalg.svdvals(frames.double()), p=1, dim=0)
    assert rank_me(frames) == pytest.approx(float((-shares * shares.log()).sum().exp()))
    assert rank_me(frames[:1].expand(500, -1)) == pytest.approx(1, abs=1e-3)
    assert rank_me(0 * frames) == 1


def test_the_probe_is_scored_on_what_it_was_not_fitted_on():
    def cer(channels_of_second_fold):
        sample = []
        for row in range(8):
            letters = torch.randint(1, 4, (20,))
            frames = torch.stack([letters, 0 * letters], 1).flatten()
            x = 8 * torch.eye(4)[channels_of_second_fold if row % 2 else range(4), :][frames]
            sample.append((x.repeat(1, 4)[None], "".join(" abc"[letter] for letter in letters)))
        return probe_cer(sample, [0, 1] * 4)

    assert cer([0, 1, 2, 3]) == 0
    assert cer([0, 2, 3, 1]) > 40


def test_the_best_layer_follows_each_scores_direction_and_is_never_one_without_a_value():
    values = {"z": math.nan, "block.0": 10, "c": 20}
    layers = {layer: {"cer": value, "word_map": value} for layer, value in values.items()}
    assert best_layer(layers, "cer") == "block.0"
    assert best_layer(layers, "word_map") == "c"
