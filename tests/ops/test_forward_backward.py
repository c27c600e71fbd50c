import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_near
from w2v.ops import forward_backward
from w2v.ops.forward_backward import Graph, SharedGraph, each_log_total


def random_graph(seed, states=4, pdfs=3):
    rng = np.random.default_rng(seed)
    arcs = np.argwhere((rng.random((states, states)) < 0.5) | np.eye(states, dtype=bool))
    first, last = np.where(rng.random((2, states)) < 0.4, -np.inf, rng.normal(size=(2, states)))
    first[0] = last[0] = -1.0
    return Graph(rng.integers(0, pdfs, states), first, last, *arcs.T, rng.normal(size=len(arcs)))


def every_path(scores, graph, leak=0.0):
    """The log total of scores [T, pdfs], one path at a time."""
    steps = np.zeros((len(graph.pdfs),) * 2)
    steps[graph.sources, graph.targets] = np.exp(graph.weights)
    steps += leak * SharedGraph(graph).usual_states()
    paths = np.array(list(itertools.product(range(len(steps)), repeat=len(scores))))
    weights = np.exp(graph.first[paths[:, 0]] + graph.last[paths[:, -1]])
    weights *= steps[paths[:, :-1], paths[:, 1:]].prod(1)
    emitted = scores[torch.arange(len(scores)), graph.pdfs[paths]].sum(1)
    return (emitted.exp() * torch.from_numpy(weights)).sum().log()


@pytest.fixture(params=["each", "dense", "sparse"])
def total(request, monkeypatch):
    if request.param == "each":
        return lambda x, lengths, graph: each_log_total(x, lengths, [graph] * len(x))[0]
    if request.param == "sparse":
        monkeypatch.setattr(forward_backward, "_DENSE_UP_TO", 0)
    return lambda x, lengths, graph: SharedGraph(graph).log_total(x, lengths)[0]


def scores_of(*shape, dtype=torch.float64):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    return (3 * values).requires_grad_()


@pytest.mark.parametrize("seed", range(6))
def test_forward_scores_equal_the_sum_over_every_path(total, seed):
    graph, scores, lengths = random_graph(seed), scores_of(3, 5, 3), torch.tensor([5, 1, 3])
    expected = torch.stack([every_path(x[:n], graph) for x, n in zip(scores, lengths, strict=True)])
    found = total(scores.float(), lengths, graph)
    assert found.dtype == torch.float32
    assert_near(found, expected, 1e-5)
    assert_near(*(torch.autograd.grad(values.sum(), scores)[0] for values in (found, expected)))


def test_the_leak_is_a_jump_to_the_usual_states():
    graph, scores = random_graph(1), scores_of(1, 5, 3)
    found = SharedGraph(graph, leak=0.3).log_total(scores, torch.tensor([4]))[0][0]
    expected = every_path(scores[0, :4], graph, leak=0.3)
    assert_near(found, expected, 1e-9)
    assert_near(*(torch.autograd.grad(values, scores)[0] for values in (found, expected)), 1e-9)


def test_gradcheck_also_for_a_strided_input(total):
    graph, lengths = random_graph(2), torch.tensor([10, 4])
    assert torch.autograd.gradcheck(
        lambda x: total(x.permute(2, 1, 0)[..., ::2], lengths, graph), scores_of(6, 10, 2)
    )


def test_a_scaled_loss_scales_the_gradient(total):
    scores, lengths = scores_of(2, 6, 3, dtype=torch.float16), torch.tensor([6, 2])
    scales = torch.tensor([1024.0, -2.0])
    (total(scores, lengths, random_graph(3)) * scales).sum().backward()
    real = torch.arange(6) < lengths[:, None]
    assert_near(scores.grad.sum(2) / scales[:, None], real, 2e-3)  # a frame's occupancies sum to 1


def ctc_graph(labels):
    pdfs = np.array([0, *itertools.chain(*((label, 0) for label in labels))])
    states = range(len(pdfs))
    arcs = [(a, b) for a in states for b in states[a : a + 3] if b - a < 2 or pdfs[a] != pdfs[b]]
    first = np.where(np.array(states) < 2, 0.0, -np.inf)
    return Graph(pdfs, first, first[::-1].copy(), *np.array(arcs).T, np.zeros(len(arcs)))


def test_a_ctc_shaped_graph_gives_ctc_loss():
    rng = np.random.default_rng(0)
    labels, lengths = [rng.integers(1, 4, n) for n in (60, 1, 7)], torch.tensor([400, 9, 30])
    logits = scores_of(3, 400, 6)
    scores = logits.log_softmax(2)
    found = -each_log_total(scores.float(), lengths, list(map(ctc_graph, labels)))[0]
    targets = torch.from_numpy(np.concatenate(labels))
    expected = F.ctc_loss(scores.transpose(0, 1), targets, [400, 9, 30], [60, 1, 7], 0, "none")
    assert_near(found, expected, 1e-5)
    assert_near(
        *(torch.autograd.grad(x.sum(), logits, retain_graph=True)[0] for x in (found, expected)),
        1e-3,
    )


def test_a_row_without_a_path_has_no_total_and_no_gradient(total):
    scores = scores_of(3, 20, 3, dtype=torch.float32)
    totals = total(scores, torch.tensor([20, 10, 0]), ctc_graph([1] * 6))
    assert totals.isneginf().tolist() == [False, True, True]
    totals.backward(torch.ones(3))
    assert scores.grad.sum((1, 2)).tolist() == pytest.approx([20, 0, 0])
