import json
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from tests.helpers import assert_same_run, rows_of, run


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def test_tensorboard_has_grouped_tags_and_the_settings(trained):
    board = EventAccumulator(str(trained / "tensorboard")).Reload()
    tags = set(board.Tags()["scalars"])
    assert {"train/loss", "valid/loss", "optim/lr", "system/memory_gib"} <= tags
    assert "valid_accuracy_step/12" in tags and all("/" in tag for tag in tags)
    content = board.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert settings["optim.lr"].number_value == 0.003


def test_mlflow_gets_one_run_across_a_resume(w2v, micro):
    for updates in (4, 7):
        assert "WARNING" not in w2v(*micro, "tracker=mlflow", f"trainer.max_updates={updates}")
    read_back = """
import json, mlflow, pathlib
client = mlflow.MlflowClient(pathlib.Path("mlruns").absolute().as_uri())
(run,) = client.search_runs([client.get_experiment_by_name("w2v").experiment_id])
losses = [[m.step, m.value] for m in client.get_metric_history(run.info.run_id, "train/loss")]
print(json.dumps([losses, run.data.params["optim.lr"], run.info.status, run.data.tags]))
"""
    losses, rate, status, tags = json.loads(run(program=["-c", read_back], forked=True).stdout)
    assert losses == [[row["update"], row["loss"]] for row in rows_of(Path("run"))]
    assert (rate, status) == ("0.003", "FINISHED")
    assert {k: v for k, v in tags.items() if "resumed" in k} == {"resumed.trainer.max_updates": "7"}


def test_wandb_gets_one_run_across_a_resume(w2v, micro):
    for updates in (4, 7):
        assert "WARNING" not in w2v(*micro, "tracker=wandb", f"trainer.max_updates={updates}")
    first, second = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert first.name == second.name  # the run's id
    losses = [repr(row["loss"]).encode() for row in rows_of(Path("run"))]
    assert [loss in first.read_bytes() for loss in losses] == [True] * 4 + [False] * 3
    assert [loss in second.read_bytes() for loss in losses] == [False] * 4 + [True] * 3
    assert b"warmup_updates" in first.read_bytes()


def test_a_tracker_that_fails_changes_nothing_and_catches_up(w2v, micro, trained, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://store")
    assert "WARNING: tracker=mlflow has failed" in w2v(*micro, "tracker=mlflow")
    assert_same_run(Path("run"), trained)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    w2v(*micro, "tracker=mlflow")
    (losses,) = Path("mlruns").rglob("train/loss")
    assert len(losses.read_text().splitlines()) == 12


def test_a_missing_tracker_gives_the_install_command(w2v, micro, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert 'pip install ".[wandb]"' in w2v.refuses(*micro, "tracker=wandb")
    assert not Path("run").exists()
