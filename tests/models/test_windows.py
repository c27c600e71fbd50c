import pytest
import torch

from tests.helpers import make_task
from w2v.models.recogniser import Recogniser
from w2v.models.windows import windowed_layers


@pytest.mark.parametrize("name", ["wav2vec2", "conformer", "wav2vec", "log_mel"])
def test_windows_join_into_the_frames_of_one_pass(name):
    """On steady noise, where a window has the statistics of the whole."""
    task = make_task({"name": "ctc", "head": {"layers": [[8, 5]], "frame_ms": 40}}, name)
    model = Recogniser(task.model, task.readout, {"name": "ctc"}, {}).eval()
    audio = torch.randn(43 * 16000 + 123)
    with torch.no_grad():
        whole = model.layer("logits", audio[None])[0][0]
    errors = (windowed_layers(model, ["logits"], audio)["logits"] - whole).abs()
    shifted = (whole[1:] - whole[:-1]).abs()
    assert all(part.mean() < 0.1 * shifted.mean() for part in errors.split(50))
