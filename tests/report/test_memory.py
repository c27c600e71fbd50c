"""The memory that `w2v check` estimates, and the refusal of a run that cannot fit."""

import contextlib
import re
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import MICRO, SMALLEST, batch_for, make_task, run, smallest, write_spoken
from w2v.checkpoints.loading import save
from w2v.commands.check.memory import estimate_memory
from w2v.data.batch import Batcher
from w2v.errors import W2VError
from w2v.models import model_config
from w2v.models.base import Recomputable
from w2v.ops.backend import use_backend
from w2v.tasks import task_config
from w2v.training import costs
from w2v.training.config import TrainConfig, TrainerConfig
from w2v.training.costs import check_fits
from w2v.training.optim import LossScale, Optimizer
from w2v.training.step import PhaseTimes, Step
from w2v.utils import devices
from w2v.utils.process import RankInfo

CPU, GPU = torch.device("cpu"), torch.device("cuda")
GIB = 2**30
XLS_R_2B = {"name": "wav2vec2", "layers": 48, "width": 1920, "heads": 16, "feed_forward": 7680}
MASKED = {"name": "masked_contrastive"}
FULL = {"name": "ctc", "unfreeze_after": 0}
LORA = FULL | {"lora_rank": 4}
FROZEN = {"name": "ctc", "unfreeze_after": None}


def config_of(task, **trainer):
    trainer = TrainerConfig(**trainer)
    return TrainConfig(data="demo", model=task.model.config, task=task.config, trainer=trainer)


def real_peak(build, samples, precision, recompute):
    """Of all that torch allocates for a task, its optimiser, and an update of two passes."""
    with torch.profiler.profile(profile_memory=True) as profile, use_backend("cuda"):
        task = build()
        for module in task.modules():
            if isinstance(module, Recomputable):
                module.recompute = recompute
        optimizer = Optimizer(config_of(task).optim, task, last_update=1)
        group = SimpleNamespace(rank=0)
        step = Step(task, optimizer, LossScale(1), group, Batcher(samples), CPU, precision, 0)
        step.forward_backward([batch_for(task, [samples])] * 2, 1, precision, 1, PhaseTimes(CPU))
        optimizer.step(update=1, factor=1)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


def estimated_peaks(task, samples, precision):
    config = config_of(task, precision=precision)
    estimates = estimate_memory(config, task, batch_for(task, [samples]), 1)
    return [sum(parts.values()) for parts in estimates]


@pytest.mark.parametrize("settings", [MASKED, LORA], ids=["pre-training", "lora"])
def test_the_estimate_is_near_a_real_peak_with_and_without_recompute(settings):
    def build():
        return make_task(settings, "wav2vec2", width=64, layers=6)

    estimates = estimated_peaks(build(), 64_000, "fp32")
    real = [real_peak(build, 64_000, "fp32", recompute) for recompute in (False, True)]
    assert real[1] < 0.9 * real[0]
    assert estimates == pytest.approx(real, rel=0.15)


CASES = {name: (FULL | {"layerdrop": 0.5}, name, {}) for name in SMALLEST}
CASES |= {
    "gru": ({"name": "wav2vec"}, "wav2vec", {"aggregator": "gru", "gru_dim": 8}),
    "vq": ({"name": "wav2vec"}, "wav2vec", {"vq_type": "kmeans", "vq_vars": 4}),
    "best_rq": ({"name": "best_rq"}, "conformer", {}),
    "units": ({"name": "hubert"}, "hubert", {}),
    "lfmmi": ({"name": "lfmmi"}, "wav2vec", {}),
}


@pytest.mark.parametrize("name", CASES)
def test_every_encoder_and_task_is_estimated_and_still_runs_afterwards(name):
    settings, encoder, sizes = CASES[name]
    task = make_task(settings, encoder, **sizes)
    batch = batch_for(task, [16_000])
    plain, recomputing = estimate_memory(config_of(task), task, batch, 1)
    assert min(plain["activations"], recomputing["activations"]) > batch.waveforms.nbytes
    assert task(batch, 1).sum.isfinite()


def test_layerdrop_does_not_lower_the_estimate():
    tasks = [make_task(FULL | {"layerdrop": p, "mask_prob": 0.1}, "wav2vec2") for p in (0, 0.99)]
    assert estimated_peaks(tasks[0], 16_000, "bf16") == estimated_peaks(tasks[1], 16_000, "bf16")


def test_half_precision_copies_are_half_of_the_weights():
    task = make_task(MASKED, "wav2vec2", width=256, layers=4)
    for parts in estimate_memory(config_of(task), task, batch_for(task, [16_000]), 1):
        assert parts["half-precision copies"] == pytest.approx(parts["weights"] / 2, rel=0.15)


def test_check_counts_two_billion_parameters_without_building_them(corpus, tmp_path):
    measured = (
        "import resource, w2v.cli.hydra_app; from w2v.cli.main import main\n"
        "def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024\n"
        "before = peak(); main(); print('grew by', peak() - before)"
    )
    sizes = [f"model.{key}={XLS_R_2B[key]}" for key in ("layers", "width", "feed_forward")]
    words = ["check", f"data={corpus}", "model=wav2vec2_large", *sizes, "decode=false"]
    out = run(*words, program=("-c", measured), cwd=tmp_path).stdout
    assert "parameters: 2,161,899,648, of which 2,161,899,648 learn" in out
    assert "checkpoints: 25.9 GB each" in out
    assert re.search(r"one GPU.*\n +fits cards of \(GB\) +80 ", out)
    assert int(re.search(r"grew by (\d+)", out)[1]) < GIB / 2


def test_check_tells_fine_tuning_recipes_apart(w2v, tmp_path):
    save(make_task(MASKED, "wav2vec2", width=128).model, tmp_path / "start.pt")
    data = write_spoken(tmp_path, ["ONE TWO", "TWO ONE", "ONE"])
    learning = {}
    for recipe in ("lora", "full"):
        out = w2v("check", f"data={data}", "task=ctc", "checkpoint=start.pt", f"recipe={recipe}")
        assert "fits cards of (GB)" in out
        counts = re.search(r"parameters: ([\d,]+), of which ([\d,]+)", out).groups()
        total, learning[recipe] = (int(count.replace(",", "")) for count in counts)
    assert learning["lora"] < total / 4 and 0.9 * total < learning["full"] < total


PLUG_IN = """
import dataclasses, torch, w2v
from w2v.tasks.wav2vec import Wav2VecTask, Wav2VecTaskConfig

class Peeking(Wav2VecTask):
    def __init__(self, config, model):
        super().__init__(config, model)
        self.first = float(next(model.parameters()).detach().sum())

    def forward(self, batch, update):
        self.loudest = float(batch.waveforms.sum())
        return super().forward(batch, update)

w2v.register_task("peeking", Wav2VecTaskConfig, Peeking)
"""


def test_check_says_what_it_cannot_do_for_a_plug_in_that_needs_values(corpus, tmp_path):
    (tmp_path / "peeking.py").write_text(PLUG_IN)
    words = [f"data={corpus}", "model=wav2vec_tiny", "plugins=[peeking.py]", "task=peeking"]
    done = run("check", *words, *MICRO, "decode=false", cwd=tmp_path)
    assert "parameters: " in done.stdout and "Activations are not estimated" in done.stdout
    assert "Traceback" not in done.stderr


def test_check_warns_of_a_batch_or_a_run_out_of_proportion(w2v, corpus):
    check = ["check", f"data={corpus}", *smallest("convnet"), "decode=false"]
    out = w2v(*check, "trainer.max_updates=100")
    assert "whole corpus" not in out and "hears its corpus" not in out
    out = w2v(*check, "trainer.max_updates=50000", "trainer.batch_seconds=500")
    assert "trainer.batch_seconds=500 is more than the whole corpus" in out
    assert "hears its corpus 50,000 times" in out


@pytest.fixture
def refusal(monkeypatch):
    """For 2.16 billion parameters, whose weights take 8.05 GiB. Empty if the run may start."""

    def refusal(task=MASKED, gpu=None, host=1000, ranks=1, **settings):
        card = SimpleNamespace(total_memory=(gpu or 0) * GIB)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(costs, "host_bytes", lambda: host * GIB)
        model = model_config(XLS_R_2B)
        config = TrainConfig(data="demo", model=model, task=task_config(task), **settings)
        try:
            check_fits(config, RankInfo(0, ranks, 0, ranks), GPU if gpu else CPU)
        except W2VError as error:
            return str(error)
        return ""

    return refusal


def test_a_gpu_must_hold_weights_gradients_and_moments(refusal):
    assert "needs at least 32.2 GiB, and this GPU has 32.0 GiB" in refusal(gpu=32)
    assert not refusal(gpu=33, ranks=8)
    assert "Saving a checkpoint needs 24.1 GiB" in refusal(gpu=80, host=16)


def test_ranks_share_a_hosts_memory(refusal):
    assert not refusal(host=64)
    assert "for the 2 ranks here, and this machine has 64.0 GiB" in refusal(host=64, ranks=2)


def test_only_what_fine_tuning_is_sure_to_hold_is_counted(refusal):
    assert "recipe=lora" in refusal(FULL, gpu=32)
    assert not refusal(FULL | {"unfreeze_after": 10**6}, gpu=32)  # the run may end before that
    assert not refusal(LORA, gpu=9)
    assert refusal(FROZEN, gpu=8)
    assert not refusal(FROZEN, host=1, init_from="mapped.pt")


def test_the_lower_bound_is_below_a_real_peak(monkeypatch):
    def build():
        return make_task(MASKED, "wav2vec2", width=256)

    task = build()
    peak = real_peak(build, 4_000, "fp32", recompute=True)
    for share, outcome in (1, contextlib.nullcontext()), (0.8, pytest.raises(W2VError)):
        monkeypatch.setattr(costs, "host_bytes", lambda share=share: share * peak)
        with outcome:
            check_fits(config_of(task), RankInfo(), CPU, task)


def test_counting_a_model_takes_no_memory():
    outline = costs.task_outline(config_of(make_task({"name": "best_rq"}, "conformer")))
    assert all(weight.is_meta for weight in outline.state_dict().values())


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_host_has_its_jobs_limit_and_its_swap(line, file, tmp_path, monkeypatch):
    files = {
        "meminfo": "MemTotal:  8000 kB\nSwapTotal:  1 kB\n",
        "self/cgroup": f"5:cpu:/other\n{line}\n",
        "job/step/memory.max": "max\n",
        file: "4096\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(devices, "_PROC", tmp_path)
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    assert devices.host_bytes() == 4096 + 1024
