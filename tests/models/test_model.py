import pytest
import torch

from tests.helpers import assert_near, batch_for, make_task, speech
from w2v.errors import W2VError
from w2v.models import Wav2VecConfig
from w2v.models.wav2vec import long_layer
from w2v.tasks import Wav2VecTaskConfig, build_task

VARIANTS = [
    {},
    {"activation": "gelu", "skip_connections_feat": True, "agg_zero_pad": True},
    {"conv_aggregator_layers": [[12, 13, 1], [16, 1, 1]], "non_affine_group_norm": True},
    {"vq_type": "kmeans", "vq_vars": 6, "aggregator": "gru", "gru_dim": 8},
]


def test_the_large_model_has_the_published_size():
    with torch.device("meta"):
        task = build_task(Wav2VecTaskConfig(), Wav2VecConfig())
    model = task.model
    assert round(sum(p.numel() for p in task.parameters()) / 1e6, 1) == 32.5
    assert (model.geometry.receptive_field, model.geometry.stride) == (465, 160)


@pytest.mark.parametrize("options", VARIANTS)
def test_batch_mates_change_no_layer(options):
    task = make_task(**options).eval()
    batch = batch_for(task, [2704, 16000])
    for name in task.model.layer_names():
        alone, (frames,) = task.model.layer(name, batch.waveforms[:1, :2704])
        together, lengths = task.model.layer(name, batch.waveforms, [2704, 16000])
        assert frames == lengths[0] == len(alone[0]) == task.model.layer_geometry(name).frames(2704)
        assert_near(together[0, :frames], alone[0], 1e-5)


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("keep_bytes", [0, 20_000, 10**9])
def test_a_long_recording_in_passes_equals_one_pass(options, keep_bytes):
    model = make_task(**options).model.eval()
    audio = torch.from_numpy(speech(20_011)) * torch.linspace(0.05, 1, 20_011)
    for name in model.layer_names():
        chunked = long_layer(model, name, audio, chunk_samples=1700, keep_bytes=keep_bytes)
        assert_near(chunked, model.layer(name, audio[None])[0][0], 1e-5)


def test_wrong_arguments_are_named():
    model = make_task().model
    with pytest.raises(ValueError, match=r"\[batch, samples\]"):
        model(torch.zeros(1000))
    with pytest.raises(ValueError, match="from 0 to 1000"):
        model(torch.zeros(1, 1000), [1001])
    with pytest.raises(ValueError, match="whole numbers"):
        model(torch.zeros(2, 1000), torch.tensor([1.0, 0.5]))
    with pytest.raises(W2VError, match=r"Did you mean encoder\.4"):
        model.layer("encoder.44", torch.zeros(1, 1000))
