"""The CPU's kernels for training on many frames, against the plain references."""

from unittest import mock

import pytest
import torch

from tests.helpers import assert_near
from tests.ops.test_backends import assert_equals_plain, random
from w2v.models import masked
from w2v.ops import attention, conv
from w2v.ops.lengths import Lengths

FRAMES = 259


def attend(query, key, value, scores=None, lengths=(FRAMES, FRAMES), dropout=0.1):
    torch.manual_seed(3)
    padding = attention.Padding.of(Lengths.of(list(lengths), query[:, 0]), FRAMES)
    return attention.attention(query, key, value, padding, scores, dropout)


def dropout_factors(dropout):
    """Equal weights on one-hot values give back what dropout multiplied each weight by."""
    zeros = torch.zeros(2, 3, FRAMES, FRAMES)
    return FRAMES * attend(zeros, zeros, torch.eye(FRAMES).expand_as(zeros), dropout=dropout)


@pytest.mark.parametrize("lengths", [(FRAMES, FRAMES), (FRAMES, 7), (0, 100)])
@pytest.mark.parametrize("has_positions", [False, True])
def test_attention_equals_the_plain_form_with_the_same_dropout(lengths, has_positions, monkeypatch):
    monkeypatch.delattr(attention.F, "scaled_dot_product_attention")
    factors = dropout_factors(0.1)
    monkeypatch.setattr(attention.F, "dropout", lambda weights, _: weights * factors)
    shapes = [(2, 3, FRAMES, 6)] * 3 + [(2, 3, FRAMES, FRAMES)] * has_positions
    assert_equals_plain(lambda *inputs: attend(*inputs, lengths=lengths), random(*shapes))


@pytest.mark.parametrize("dropout", [0.1, 0.5, 0.9])
def test_attention_drops_the_asked_share_independently_and_keeps_the_mean(dropout):
    factors = dropout_factors(dropout)
    is_dropped = factors == 0
    assert is_dropped.float().mean() == pytest.approx(dropout, abs=0.003)
    assert_near(factors, ~is_dropped / (1 - dropout), 1e-4)
    for axis in range(4):
        both = is_dropped & is_dropped.roll(1, axis)
        assert both.float().mean() == pytest.approx(dropout**2, abs=0.003)


@pytest.mark.parametrize("kernel", [64, 65, 128])
@pytest.mark.parametrize(("rows", "frames"), [(2, 516), (30, 37)])
def test_a_long_grouped_convolution_in_tiles(kernel, rows, frames, monkeypatch):
    monkeypatch.delattr(conv, "conv_channels_last")
    inputs = random((rows, frames, 6), (6, 3, kernel), (6,))
    assert conv.grouped_conv(*inputs).shape == inputs[0].shape
    assert_equals_plain(conv.grouped_conv, inputs)


def test_sloped_scores_equal_their_product():
    distances = torch.rand(2, 1, FRAMES, FRAMES)

    def attend_with_slopes(query, key, value, slopes):
        is_fast = attention.runs_by_head(query, FRAMES, 0.1)
        product = slopes[:, None, None] * distances
        scores = attention.SlopedScores(slopes, distances) if is_fast else product
        return attend(query, key, value, scores)

    factors = dropout_factors(0.1)
    with mock.patch.object(attention.F, "dropout", lambda weights, _: weights * factors):
        assert_equals_plain(attend_with_slopes, random(*[(2, 3, FRAMES, 6)] * 3, (3,)))


def test_a_feed_forward_layer_in_parts_equals_the_whole_and_a_hook_sees_the_whole(monkeypatch):
    layer = masked.FeedForward(masked.MaskedConfig(width=4), torch.nn.GELU(), 0.0)
    (x,) = random((3, 7, 4))
    upstream = torch.randn(x.shape)

    def results():
        with mock.patch.object(layer[1], "forward", wraps=layer[1].forward) as activation:
            y = layer(x)
        return activation.call_count, [
            y,
            *torch.autograd.grad(y, [x, *layer.parameters()], upstream),
        ]

    _, whole = results()
    monkeypatch.setattr(masked, "LARGEST_HEAP_BYTES", 400)  # the inner tensor has 1,344
    parts, in_parts = results()
    assert parts == 4
    torch.testing.assert_close(in_parts, whole)
    layer[0].register_forward_hook(lambda *_: None)
    assert results()[0] == 1
