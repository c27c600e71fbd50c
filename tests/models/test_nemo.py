import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from tests.helpers import assert_near, batch_for, make_task, need
from w2v.checkpoints.pretrained import flat_weights

LAYER = r"encoder.layers.\1."
NAMES = {
    "subsample.0": "encoder.pre_encode.conv.0",
    "subsample.1": "encoder.pre_encode.conv.2",
    "projection": "encoder.pre_encode.out",
    "predictor.0": "decoder.decoder_layers.0",
    "predictor.2": "decoder.decoder_layers.2",
    "target_projection": "loss.target_proj",
}
IN_A_BLOCK = {
    "first.0": "feed_forward1.linear1",
    "first.3": "feed_forward1.linear2",
    "last.0": "feed_forward2.linear1",
    "last.3": "feed_forward2.linear2",
    "attention.content_bias": "self_attn.pos_bias_u",
    "attention.position_bias": "self_attn.pos_bias_v",
    "attention.(q|k|v|out|pos)[a-z]*": r"self_attn.linear_\2",
    "conv.gate": "conv.pointwise_conv1",
    "conv.depthwise": "conv.depthwise_conv",
    "conv.norm": "conv.batch_norm",
    "conv.out": "conv.pointwise_conv2",
}
for number, name in enumerate(["feed_forward1", "self_att", "conv", "feed_forward2", "out"]):
    IN_A_BLOCK[f"norms.{number}"] = f"norm_{name}"
NAMES |= {rf"blocks.(\d).{ours}": LAYER + theirs for ours, theirs in IN_A_BLOCK.items()}


@pytest.mark.optin
def test_the_conformers_outputs_and_loss_are_nemos(tmp_path):
    need(os.environ.get("NEMO_PYTHON"), "set NEMO_PYTHON to a Python that has nemo-toolkit[asr]")
    settings = {
        "name": "masked_contrastive",
        "masking": "patch",
        "patch_size": 16,
        "num_negatives": 12,
    }
    task = make_task(settings, "conformer", vq_type="none").eval()
    batch = batch_for(task, [32000, 32000])
    negatives = batch.extras["negatives"]
    negatives[1] = negatives[0]  # NeMo draws once for all rows
    given = {"audio": batch.waveforms, "mask": batch.extras["mask"], "negatives": negatives[0]}
    torch.save(given, tmp_path / "given.pt")
    peer = [os.environ["NEMO_PYTHON"], Path(__file__).with_name("nemo_peer.py")]
    subprocess.run([*peer, tmp_path / "given.pt", tmp_path / "made.pt"], check=True)
    made = torch.load(tmp_path / "made.pt")

    for name, weight in flat_weights(task).items():
        pattern = next(pattern for pattern in NAMES if re.match(pattern, name))
        weight.copy_(made["weights"].pop(re.sub(pattern, NAMES[pattern], name)).view_as(weight))
    assert not made["weights"]
    assert_near(task.model.front_end(batch.waveforms, batch.lengths)[0], made["mel"])
    assert_near(task.model(batch.waveforms).c, made["c"])
    assert_near(task(batch, 1).sum, made["loss"])
