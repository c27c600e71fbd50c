"""What every encoder promises: layers in one pass, no deeper than needed, and working hooks."""

import pytest
import torch
from torch import nn

from tests.helpers import assert_near, batch_for, make_task

WITH_BLOCKS = ["wav2vec", "wav2vec2", "conformer", "hubert", "wavlm", "data2vec", "w2v_bert"]
every_encoder = pytest.mark.parametrize("name", [*WITH_BLOCKS, "log_mel"])


def encoder(name):
    task = make_task({"name": "ctc", "unfreeze_after": 0}, name).eval()
    batch = batch_for(task, [5000, 3001])
    return task.model, (batch.waveforms, [5000, 3001])


def blocks_of(model):
    """By the layer that each gives."""
    found = {}
    for path, module in model.named_modules():
        stack, _, number = path.rpartition("blocks.")
        if "blocks." in path and number.isdigit():
            found[f"{stack or 'block.'}{number}"] = module
    return found


@every_encoder
def test_layers_in_one_pass_equal_each_alone(name):
    model, audio = encoder(name)
    names = model.layer_names()[::-1]
    together = model.layers(names, *audio)
    assert list(together) == names
    for layer in names:
        alone, lengths = model.layer(layer, *audio)
        assert_near(together[layer], alone, 1e-5)
        assert alone[1, : lengths[1]].any() and not alone[1, lengths[1] :].any()


@pytest.mark.parametrize("name", WITH_BLOCKS)
def test_hooks_see_each_block_once_and_nothing_runs_past_the_last_layer(name):
    model, audio = encoder(name)
    expected, seen = model.layers(model.layer_names(), *audio), []
    for layer, block in blocks_of(model).items():
        block.register_forward_hook(lambda _, __, out, layer=layer: seen.append((layer, out)))
    assert_near(model(*audio).c, expected["c"], 1e-5)
    assert [layer for layer, _ in seen] == list(blocks_of(model)) != []
    for layer, out in seen:
        assert_near(out[0], expected[layer][0], 1e-5)
    first = seen[0][0]
    seen.clear()
    model.layers([first], *audio)
    assert [layer for layer, _ in seen] == [first]


@pytest.mark.parametrize("name", ["wav2vec", "wav2vec2"])
def test_a_hook_or_an_adapter_on_any_convolution_takes_effect(name):
    convolutions = [p for p, m in encoder(name)[0].named_modules() if isinstance(m, nn.Conv1d)]
    assert len(convolutions) == 7
    for path in convolutions:
        (hooked, audio), (wrapped, _) = encoder(name), encoder(name)
        before = hooked(*audio).c
        hooked.get_submodule(path).register_forward_hook(lambda _, __, out: out.tanh())
        wrapped.set_submodule(path, nn.Sequential(wrapped.get_submodule(path), nn.Tanh()))
        assert not torch.allclose(hooked(*audio).c, before)
        assert_near(wrapped(*audio).c, hooked(*audio).c, 1e-5)


@every_encoder
def test_a_mask_reaches_c_and_every_weight_is_the_encoders_own(name):
    model, audio = encoder(name)
    mask = torch.zeros(2, 3, dtype=torch.bool)
    mask[0, 1] = True
    plain, masked = model(*audio).c, model(*audio, mask=mask).c
    assert not torch.allclose(plain[0], masked[0])
    assert_near(masked[1], plain[1])
    if weights := list(model.parameters()):
        torch.autograd.grad(masked.sum(), weights)  # which raises for one that has no part in c
