"""Sizes beyond docs/limits.md are refused by real commands, under a cap on memory and CPU time."""

import functools
import gzip
import json
import shutil

import pytest
import torch

from tests.helpers import make_task, pretrained, run
from w2v.checkpoints.convert.fairseq import export_fairseq
from w2v.checkpoints.convert.hugging_face_export import export_hf
from w2v.checkpoints.loading import save
from w2v.errors import W2VError
from w2v.models import build_model, limits, model_config
from w2v.models.limits import shapes_only
from w2v.tasks import build_task, task_config

# All the commands share one process, which may grow by 1 GiB and work for two minutes.
CAPPED = """
import json, resource, sys, psutil
from w2v.cli.main import main
from w2v.commands import COMMANDS
for command in COMMANDS.values(): command.load()  # before the cap, which is for the work
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 2**30] * 2)
resource.setrlimit(resource.RLIMIT_CPU, [120, 120])
for command in json.loads(sys.argv[1]):
    sys.argv = ["w2v", *command.split()]
    try:
        main()
    except SystemExit as stop:
        print("refused:", stop.code)
"""
TRAIN = "train data=demo"
MASKED = f"{TRAIN} model=wav2vec2_base"
EXTRACT = "extract data=demo out=features"
OVER = "over w2v's limit"
COMMANDS = {
    f"{TRAIN} task.num_negatives=1000000000": OVER,
    f"{TRAIN} model.prediction_steps=1000000": OVER,
    f"{TRAIN} model.conv_feature_layers=[[100000,10,5],[100000,8,4]]": OVER,
    f"{TRAIN} model.conv_feature_layers=[[8,4000,4000],[8,4000,4000]]": "limit of 10 s",
    f"{TRAIN} model.prediction_steps=1000 model.conv_feature_layers=[[4096,400,160]] "
    "model.conv_aggregator_layers=[[4096,1,1]]": "billion parameters",
    f"{TRAIN} trainer.batch_seconds=9e7": OVER,
    f"{TRAIN} trainer.devices=100000": OVER,
    f"{TRAIN} loader.workers=100000": OVER,
    f"{MASKED} model.layers=1000000": OVER,
    f"{MASKED} model.layers=1000 model.width=6144": "billion parameters",
    f"{MASKED} model.layers=1000": "GiB for its weights alone",
    f"{TRAIN} model=conformer_tiny model.kernel=1000001": OVER,
    "finetune data=demo task.head.layers=[[1000000,3]]": OVER,
    "check data=rows.json.gz": "times its",
    "finetune data=demo tokens=tokens.txt": "100,000",
    f"{EXTRACT} checkpoint=wide workers=100000": OVER,
    f"{EXTRACT} checkpoint=wide": f"hidden_size=196608 is {OVER}",
    f"{EXTRACT} checkpoint=deep": f"num_hidden_layers=1000000 is {OVER}",
    f"{EXTRACT} checkpoint=large": "does not match its config.json",
    f"{EXTRACT} checkpoint=fairseq.pt": OVER,
    f"{EXTRACT} checkpoint=deep.pt": OVER,
    f"{EXTRACT} checkpoint=large.pt": "do not fit the model",
    f"{EXTRACT} checkpoint=hollow.pt": "does not hold the values",
    f"{EXTRACT} checkpoint=nested.pt": "over 1,000,000 values",
    f"{EXTRACT} checkpoint=zipped.pt": "would unpack to over",
}


def write_checkpoints(folder):
    task = make_task({"name": "ctc"}, "wav2vec2")
    export_hf(pretrained(task), folder / "small")
    config = json.loads((folder / "small" / "config.json").read_text())
    for name, change in {
        "wide": {"hidden_size": 196608},
        "deep": {"num_hidden_layers": 1_000_000},
        "large": {"hidden_size": 8192, "num_hidden_layers": 30},  # within the limits, but 32 GB
    }.items():
        shutil.copytree(folder / "small", folder / name)
        (folder / name / "config.json").write_text(json.dumps(config | change))

    save(task.model, folder / "small.pt")
    for name, change in {"deep": {"layers": 10**6}, "large": {"width": 8192, "layers": 8}}.items():
        contents = torch.load(folder / "small.pt")
        contents["config"]["model"] |= change
        torch.save(contents, folder / f"{name}.pt")
    contents = torch.load(folder / "small.pt")
    contents["weights"]["model.mask_vector"] = torch.zeros(1).half().expand(10**10)
    torch.save(contents, folder / "hollow.pt")

    export_fairseq(pretrained(make_task()), folder / "fairseq.pt")
    contents = torch.load(folder / "fairseq.pt")
    contents["cfg"]["model"]["prediction_steps"] = 10**9
    torch.save(contents, folder / "fairseq.pt")
    for _ in range(12):
        contents["cfg"]["task"] = [contents["cfg"]["task"]] * 10
    torch.save(contents, folder / "nested.pt")

    torch.save({"model": {"zeros": torch.zeros(10**6)}}, folder / "zeros.pt")
    shutil.unpack_archive(folder / "zeros.pt", folder / "unpacked", "zip")
    shutil.move(
        shutil.make_archive(folder / "zipped", "zip", folder / "unpacked"), folder / "zipped.pt"
    )


def test_sizes_beyond_the_limits_are_refused_before_they_take_memory(tmp_path):
    write_checkpoints(tmp_path)
    rows = gzip.compress(b'{"audio_filepath": "a.wav"},\n' * 400_000, 1) * 100
    (tmp_path / "rows.json.gz").write_bytes(gzip.compress(b"[") + rows)
    (tmp_path / "tokens.txt").write_text("".join(f"t{number}\n" for number in range(10**6)))
    said = run(json.dumps(list(COMMANDS)), program=("-c", CAPPED), cwd=tmp_path, forked=True).stdout
    refusals = [line for line in said.splitlines() if line.startswith("refused: error: ")]
    assert len(refusals) == len(COMMANDS), said
    for (command, expected), refusal in zip(COMMANDS.items(), refusals, strict=True):
        assert expected in refusal, command


XLS_R = {"name": "wav2vec2", "conv_norm": "layer", "norm_first": True, "layers": 48, "heads": 16}
LARGEST = {
    "XLS-R 2B": XLS_R | {"width": 1920, "final_dim": 1024, "vq_dim": 1024},
    "MMS 1B": XLS_R | {"width": 1280, "adapter_width": 16},
    "HuBERT X-Large": XLS_R | {"name": "hubert", "width": 1280},
    "WavLM": {"name": "wavlm"},
    "data2vec": {"name": "data2vec"},
    "w2v-BERT 2.0": {"name": "w2v_bert", "adapter_layers": 1},
    "Conformer XXL": {"name": "conformer", "width": 1024, "layers": 42, "subsampling": 2},
    "wav2vec": {"name": "wav2vec", "project_features": "new"},
    "vq-wav2vec": {"name": "wav2vec", "vq_type": "gumbel", "vq_depth": 3, "aggregator": "gru"},
}


@pytest.mark.parametrize("settings", LARGEST.values(), ids=LARGEST)
def test_the_largest_published_models_pass_and_are_counted_rightly(settings, monkeypatch):
    config = model_config(settings)
    with shapes_only():
        model = build_model(config)
        if str(model.default_preset).startswith("published/"):
            build = functools.partial(build_model, config)
        else:
            build = functools.partial(build_task, task_config({"name": model.default_task}), config)
        weights = sum(parameter.numel() for parameter in build().parameters())
        monkeypatch.setattr(limits, "MOST_PARAMETERS", weights)
        build()
        monkeypatch.setattr(limits, "MOST_PARAMETERS", weights - 1)
        with pytest.raises(W2VError, match="billion parameters"):
            build()
