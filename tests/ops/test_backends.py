"""Every fast form equals its plain reference, gradients included."""

import pytest
import torch

from tests.helpers import assert_near, make_task
from w2v.ops import attention, conv, scores
from w2v.ops.backend import tuned_for, use_backend
from w2v.ops.cpu import products, tiled_conv
from w2v.ops.lengths import Lengths
from w2v.ops.norm import norm_act
from w2v.ops.rank import effective_rank
from w2v.ops.scores import step_scores
from w2v.ops.waveform_layer import WaveformLayer


def random(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_equals_plain(op, inputs, backend="auto", relative=2e-5):
    results = []
    for selected in (backend, "plain"):
        with use_backend(selected):
            y = op(*inputs)
        upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
        results.append([y, *torch.autograd.grad(y, inputs, upstream)])
    for fast, plain in zip(*results, strict=True):
        assert_near(fast, plain, relative)


@pytest.mark.parametrize("backend", ["auto", "cuda"])
@pytest.mark.parametrize(("kernel", "stride"), [(8, 4), (4, 2), (3, 2), (1, 1), (13, 1), (2, 5)])
@pytest.mark.parametrize("frames", [13, 40, 41])
def test_convolution(backend, kernel, stride, frames):
    whole = (frames - kernel) // stride + 1
    inputs = random((3, frames, 6), (5, 6, kernel), (5,))
    assert_equals_plain(lambda *args: conv.conv(*args, stride)[:, :whole], inputs, backend)


@pytest.mark.parametrize("kernel", [4, 5, 16])
def test_grouped_convolution(kernel):
    inputs = random((3, 11, 6), (6, 2, kernel), (6,))
    assert conv.grouped_conv(*inputs).shape == inputs[0].shape
    assert_equals_plain(conv.grouped_conv, inputs)


@pytest.mark.parametrize("outputs", [6, 3])
def test_grouped_convolution_of_data2vecs_kernel_in_tiles(outputs, monkeypatch):
    monkeypatch.setattr(conv, "MIN_ROWS", 1)
    monkeypatch.setattr(tiled_conv, "_GROUPED_TILES", 6)
    assert_equals_plain(conv.grouped_conv, random((3, 47, 6), (outputs, 2, 19), (outputs,)))


@pytest.mark.parametrize("conv_bias", [False, True])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-3, 0), (0.01, 0.5), (2**15, 0)])
def test_a_first_layer_with_a_norm_for_each_frame(conv_bias, scale, offset, monkeypatch):
    monkeypatch.setattr(products, "_BLOCK_ROWS", 50)
    layers = {"conv_norm": "layer", "conv_feature_layers": [[8, 10, 5], [8, 3, 2], [8, 2, 2]]}
    model = make_task({"name": "hubert"}, "wav2vec2", conv_bias=conv_bias, **layers).model
    audio = scale * torch.randn(2, 1503) + offset

    def front_end(*_):
        x, frames = model.front_end(audio, Lengths.of([1503, 700], audio))
        return frames.zero_padding(x)

    assert_equals_plain(front_end, list(model.convs.parameters()), relative=1e-4)


@pytest.mark.parametrize("lengths", [[40, 40], [40, 7], [0, 33]])
@pytest.mark.parametrize("has_positions", [False, True])
def test_attention_as_products(lengths, has_positions, monkeypatch):
    monkeypatch.setattr(attention, "has_onednn_products", lambda: True)
    monkeypatch.setattr(attention, "_CACHED_SCORES", 2 * 40**2)
    monkeypatch.delattr(attention.F, "scaled_dot_product_attention")
    *inputs, positions = random(*[(2, 3, 40, 6)] * 3, (2, 3, 40, 40))
    found = []
    for backend in ("auto", "plain"):
        with use_backend(backend), torch.no_grad():
            padding = attention.Padding.of(Lengths.of(lengths, positions[:, 0]), 40)
            own = positions if has_positions else None
            found.append(attention.attention(*inputs, padding, own, 0.0))
    assert_near(*found)


@pytest.mark.parametrize(("kernel", "stride"), [(8, 4), *((k, 1) for k in (2, 3, 4, 5, 8, 13, 16))])
def test_tiled_convolution_across_blocks(kernel, stride, monkeypatch):
    monkeypatch.setattr(tiled_conv, "_TILES_PER_BLOCK", 16)
    frames, taps = 523 * stride, kernel // stride
    assert tiled_conv.pays_off(torch.empty(taps, 256 * stride, 256), 2 * 523)
    whole = (frames - kernel) // stride + 1
    inputs = random((2, frames, 256), (256, 256, kernel), (256,))
    assert_equals_plain(lambda *args: conv.conv(*args, stride)[:, :whole], inputs)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("lengths", [[9, 9, 9], [9, 4, 1], [0, 9, 5]])
@pytest.mark.parametrize("kept", [False, True])
def test_norm(activation, lengths, kept):
    x, gain, bias = random((3, 9, 7), (7,), (7,))
    real = Lengths.of(lengths, x)
    settings = activation, kept
    assert_equals_plain(lambda x, *w: norm_act(3 * x + 2, real, *w, *settings), [x, gain, bias])


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-4, 0), (2.0**31, 0), (0.01, 0.5)])
@pytest.mark.parametrize("per_channel", [False, True])
def test_waveform_layer(activation, scale, offset, per_channel):
    samples = (torch.randn(3, 400, 1) + offset / scale) * scale
    frames = Lengths.of([400, 133, 3], samples).after(10, 5)

    def layer(weight, gain, bias):
        return WaveformLayer(
            samples, frames, weight, 5, gain, bias, activation, per_channel
        ).output()

    # The plain form loses digits when it takes a large offset from one channel.
    relative = 5e-4 if per_channel and offset else 2e-5
    assert_equals_plain(layer, random((6, 1, 10), (6,), (6,)), relative=relative)


@pytest.mark.parametrize("backend", ["auto", "cuda"])
@pytest.mark.parametrize(("scale", "upstream"), [(1, 1), (1e-2, 1e-12), (2.0**31, 1e12)])
def test_bf16_keeps_a_faint_band_of_the_waveform_beside_a_loud_one(backend, scale, upstream):
    """Gradients of 1e-12 and 1e12 lie outside fp16, and bf16 training has no loss scale."""
    torch.manual_seed(0)
    hum = torch.sin(0.02 * torch.arange(4000.0))[None, :, None]
    samples = scale * (hum + 0.01 * torch.randn(2, 4000, 1))
    frames = Lengths.of([4000, 1333], samples).after(10, 5)
    high_pass = torch.randn(8, 1, 9).diff(prepend=torch.zeros(8, 1, 1), append=torch.zeros(8, 1, 1))
    weights = [x.requires_grad_() for x in (high_pass, torch.ones(8), torch.randn(8))]
    layer = WaveformLayer(samples, frames, weights[0], 5, *weights[1:], "gelu", per_channel=True)
    with use_backend("plain"):
        exact = layer.output()
    with use_backend(backend), torch.autocast("cpu", torch.bfloat16):
        y = layer.output()
    assert y.dtype == torch.bfloat16 and not y[1, 265:].any()
    assert (y - exact).norm() < 0.004 * exact.norm()  # the output's own two roundings

    slope = upstream * torch.randn(exact.shape)
    expected = torch.autograd.grad(exact, weights, slope)
    gradients = torch.autograd.grad(y, weights, slope)
    # The gain's gradient is a small difference of sums that the hum rules and bf16 has rounded.
    for gradient, wanted, relative in zip(gradients, expected, (0.01, 0.25, 0.01), strict=True):
        assert_near(gradient / upstream, wanted / upstream, relative)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize(
    ("width", "kernel", "stride"), [(6, 8, 4), (6, 3, 2), (6, 1, 1), (256, 4, 2)]
)
def test_two_layers_in_blocks(activation, width, kernel, stride, monkeypatch):
    monkeypatch.setattr(products, "_BLOCK_ROWS", 300)
    samples, *weights = random((2, 10_500, 1), (width, 1, 10), width, width, (width, width, kernel))
    frames = Lengths.of([10_500, 4000], samples).after(10, 5)

    def layers(weight, gain, bias, second):
        first = WaveformLayer(samples.detach(), frames, weight, 5, gain, bias, activation)
        return first.convolved(second, stride)[:, : (2099 - kernel) // stride + 1]

    # Of a million ReLUs, a few are within rounding of zero, and switch between the backend.
    assert_equals_plain(layers, weights, relative=2e-5 if activation == "gelu" else 2e-3)


def test_products_on_the_cpu_stay_in_true_fp32():
    a, b = random((700, 512), (512, 512))
    with tuned_for(torch.device("cpu")):
        assert_near(a @ b, a.double() @ b.double(), 2e-6)


@pytest.mark.parametrize("frames", [2, 7, 30, 700])
def test_scores(frames, monkeypatch):
    monkeypatch.setattr(scores, "_BLOCK_VALUES", 20_000)
    candidates = torch.randint(3 * frames, (3, frames, 4))
    has_context = (torch.arange(frames)[:, None] >= torch.arange(5) + 1)[..., None]

    def masked(context, targets, weight, bias):
        return step_scores(context, targets, candidates, weight, bias, 1) * has_context

    assert_equals_plain(masked, random((3, frames, 6), (3, frames, 8), (5, 6, 8), (8,)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_norm_statistics_and_scores_are_fp32_under_autocast(dtype):
    x = (300 * torch.randn(1, 500, 64)).to(dtype)  # its squares overflow fp16
    weights = (Lengths.of(None, x), torch.ones(64), torch.zeros(64), "relu")
    with torch.autocast("cpu", dtype):
        y = norm_act(x, *weights)
        scores = step_scores(
            x, x, torch.arange(500).view(1, 500, 1), torch.eye(64)[None], weights[2], 1
        )
    assert y.dtype == dtype
    assert_near(y, norm_act(x.float(), *weights), 5e-3)
    assert_near(scores[0, 1:, 0, 0], (x[0, 1:].float() * x[0, :-1].float()).sum(1), 1e-6)


def test_the_norms_half_precision_gradient_keeps_its_small_terms():
    """It is orthogonal to x, by terms that are far below one rounding step of bf16."""
    x, upstream = (own.detach().bfloat16() for own in random((1, 4000, 256), (1, 4000, 256)))
    x.requires_grad_()
    y = norm_act(x, Lengths.of(None, x), *(torch.full((256,), n) for n in (1.37, 9.0)), "relu")
    y.backward(upstream)
    before, after = ((g.double() * x.double()).sum().abs() for g in (upstream, x.grad))
    assert after < before / 10


def test_effective_rank_counts_directions():
    time = torch.arange(64) * 2 * torch.pi / 64
    waves = torch.stack([(k * time).sin() for k in range(1, 6)], dim=1)
    features = torch.stack([waves, waves[:, :1].expand(-1, 5), torch.ones(64, 5)])
    assert effective_rank(features, Lengths.of(None, features)).tolist() == pytest.approx(
        [5, 1, 0], abs=1e-3
    )


@pytest.mark.parametrize("width", [6, 256])
@torch.no_grad()
def test_reused_kernels_change_no_bit_at_any_length(width):
    weights, kernels = random((width, width, 4), (width, width, 4)), {}
    for frames in (1200, 30, 2500):
        (x,) = random((2, frames, width))
        for weight in weights:
            with products.reusing(kernels):
                reused = conv.conv(x, weight, None, 2)
            assert torch.equal(reused, conv.conv(x, weight, None, 2))
    assert len(kernels) == 2
