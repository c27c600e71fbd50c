import logging
import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.helpers import MICRO, REPO, checkpoint_of, rows_of, run, speech, write_audio
from w2v.cli.main import COMMANDS
from w2v.utils.log import muted
from w2v.utils.process import tuned_environment
from w2v.utils.settings import flatten

PRESETS = sorted(path.stem for path in (REPO / "configs" / "model").glob("*.yaml"))
PRESETS.remove("log_mel")  # it has nothing to pre-train


def settings(w2v, *arguments):
    return yaml.safe_load(w2v("train", *arguments, "--cfg", "job"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, w2v):
    assert command in w2v("--help")
    assert f"w2v {command}" in w2v(command, "--help")


@pytest.mark.parametrize(
    "line",
    [
        *(name for name in COMMANDS if name != "fairseq-train"),
        "train model=conformer_tiny",
        "train model=wav2vec2_tiny",
        "finetune task=lfmmi",
    ],
)
def test_help_is_short_and_the_rest_comes_on_request(line, w2v):
    short, text = (w2v(*line.split(), flag) for flag in ("--help", "--help-all"))
    assert len(short.splitlines()) <= 50 and max(map(len, short.splitlines())) <= 100
    for key in flatten(yaml.safe_load(w2v(*line.split(), "--cfg", "job"))):
        assert re.search(rf"^  {re.escape(key)}=\S*  +\S", text, re.M), key
    assert line == "doctor" or re.search(r"Required:\n  (data|checkpoint|run_dir)= ", short)
    assert "schema" not in text
    if line.startswith(("train", "finetune")):
        tasks = re.search(r"  task= (.*(\n      .*)*)", text)[1]
        assert ("lfmmi" in tasks) == line.startswith("finetune") != ("masked" in tasks)


def test_help_shows_a_default_only_where_it_applies(w2v):
    assert "trainer.max_updates=8000 " in w2v("train", "model=hubert_small", "--help")
    assert "trainer.max_updates= " in w2v("help", "train")
    text = w2v("help", "finetune")
    assert "task.layer= " in text and "lora" in text and "paper" not in text


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("transcribe talk.wav", "Did you mean data=talk.wav?"),
        ("transcribe output=a.txt", "Did you mean out?"),
        ("transcribe model=run", "Did you mean checkpoint?"),
        ("probe data=labels.tsv", "Did you mean train?"),
        ("export checkpoint=run out=x", "Give format=, as in"),
        ("extract data=audio", "Give checkpoint= and out=, as in"),
    ],
)
def test_a_likely_slip_gets_a_hint(line, hint, w2v):
    assert hint in w2v.refuses(*line.split())


def test_a_mistake_is_one_paragraph_without_a_traceback(tmp_path):
    done = run("train", "data=nowhere", status=1, cwd=tmp_path)
    assert done.stderr.startswith("error: nowhere does not exist")
    assert len(done.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("trainer.max_update=3", "Did you mean trainer.max_updates?"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("model.dropuot=0.1", "Did you mean model.dropout?"),
        ("modle=wav2vec_tiny", "Did you mean model?"),
        ("+trainer.sav_every=1", "Did you mean trainer.save_every?"),
        ("model=wav2vec_lrage", "Did you mean wav2vec_large?"),
        ("trainer.precision=fp61", "trainer.precision=fp61 is unknown"),
        ("trainer.max_updates=many", "max_updates=many is impossible"),
        ("trainer.batch_seconds=-1", "must be above 0"),
        ("optim.lr=nan", "must be above 0"),
        ("optim.betas=[0.9]", "two numbers"),
        ("run_dir=model.pt", "promises a .pt file"),
        ("seed=1,2", "--multirun"),
        ("loader.crop_seconds=0.05", "needs 945"),
        ("model.conv_aggregator_layers=[[8,2,2]]", "stride 1"),
        ("weights=[1,2]", "each of the 1 corpora"),
        ("task.num_negatives=0", "needs negatives"),
        ("init_from=nowhere", "does not exist"),
        ("probe.train=nowhere", "does not exist"),
        ("some/audio", "Did you mean data=some/audio?"),
        ("seed=ten", "seed=ten is impossible: give a whole number"),
        ("optim.lr=low", "optim.lr=low is impossible: give a number"),
        ("overwrite=maybe", "give true or false"),
        ("--data", "as in data=VALUE"),
        ("wandb.project=x", "Set tracker=wandb"),
        ("task.speed_perturb=true", "not a setting. `w2v train --help-all` lists them"),
        ("trainer.gradient_noise=3", "not a setting. `w2v train --help-all` lists them"),
        ("task.temperature=1", "not a setting of this task"),
        ("init_from=facebook/wav2vec2-base-960h", "write hf:facebook/wav2vec2-base-960h"),
        ("trainer.device=[cpu,cuda]", "takes one value"),
        ("experiment=nowhere.yaml", "Cannot read experiment=nowhere.yaml"),
    ],
)
def test_mistakes_are_refused_before_any_work(mistake, message, w2v, corpus, tmp_path):
    assert message in w2v.refuses("train", f"data={corpus}", mistake)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["a b", "a,b", "[x] (1)", "données=é", "it's", "${x}", "2024", "a\\"]
)
def test_paths_need_only_the_shells_quoting(name, w2v, corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / name)
    run_dir = "run " + name.replace("$", "")
    w2v(
        "train",
        f"data={name}",
        f"valid=[{name},{name}]",
        "allow_overlap=true",
        f"run_dir={run_dir}",
        *MICRO,
        "trainer.max_updates=1",
    )
    config = checkpoint_of(tmp_path / run_dir)["config"]
    assert (config["data"], config["valid"]) == ([name], [name, name])


def test_groups_override_the_recipe_and_users_add_their_own(w2v, tmp_path):
    large = settings(w2v, "model=wav2vec_large", "optim=inverse_sqrt", "trainer=low_memory")
    assert (large["optim"]["lr"], large["optim"]["schedule"]) == (0.005, "inverse_sqrt")
    assert (large["trainer"]["batch_seconds"], large["trainer"]["recompute"]) == (1500, True)
    assert settings(w2v, "model=wav2vec_small", "task=wav2vec")["task"]["loss"] == "bce"
    assert settings(w2v, "experiment=librispeech_960h")["trainer"]["max_updates"] == 400_000
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    mine = "# @package _global_\ndefaults:\n  - override /model: wav2vec_base\nseed: 7\n"
    (tmp_path / "conf" / "experiment" / "mine.yaml").write_text(mine)
    own = settings(w2v, "experiment=mine", "--config-dir", "conf")
    assert (own["seed"], len(own["model"]["conv_aggregator_layers"])) == (7, 9)
    assert "experiment=FILE.yaml" in w2v.refuses("train", "-cd", "conf", "-cn", "mine")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_takes_an_update(preset, w2v, corpus, tmp_path):
    more = ["model.layers=1"] if not preset.startswith(("wav2vec_", "vq")) else []
    if preset.startswith(("data2vec2", "dinosr", "spidr")):
        more += ["task.target_blocks=1", "task.teacher_blocks=1"]
    if preset.startswith("hubert"):
        w2v("units", f"data={corpus}/u02.wav", "out=units", "clusters=3")
        more.append("units=units")
    w2v(
        "train",
        f"data={corpus}/u02.wav",
        f"model={preset}",
        "run_dir=run",
        "trainer.max_updates=1",
        "trainer.batch_seconds=1",
        *more,
    )
    assert 0 < rows_of(tmp_path / "run")[0]["loss"] < 100
    shutil.rmtree(tmp_path / "run")  # up to 400 MB


def test_multirun_gives_each_job_a_folder(w2v, micro, tmp_path):
    w2v(*micro, "--multirun", "seed=5,6", "trainer.max_updates=1")
    assert [checkpoint_of(tmp_path / "run" / job)["config"]["seed"] for job in "01"] == [5, 6]


def test_max_epochs_replaces_the_presets_limit(w2v, corpus):
    assert "are 1000.00 epochs" in w2v("check", f"data={corpus}", "trainer.max_epochs=1000")


def test_check_describes_the_corpus_and_the_plan(w2v, corpus, tmp_path):
    write_audio(tmp_path / "more" / "phone.wav", speech(40000), 8000)
    write_audio(tmp_path / "more" / "blip.wav", speech(900))
    write_audio(tmp_path / "more" / "silence.wav", 0 * speech(9000))
    write_audio(tmp_path / "dev.wav", speech(10000, 20))
    out = w2v("check", f"data=[{corpus},more]", "valid=dev.wav", *MICRO, "out=rejects.tsv")
    for expected in (
        "data: 15 utterances",
        "4-6 s         1 #",
        "8000 Hz (1), 16000 Hz (14)",
        "too short: 1",
        "constant: 1",
    ):
        assert expected in out
    assert "8 updates per epoch, of up to 2 s each; 1500 updates are 187.50 epochs" in out
    assert len(Path("rejects.tsv").read_text().splitlines()) == 3
    assert "largely by chance" not in out
    assert "(held out). With so few, best.pt" in w2v("check", f"data={corpus}", *MICRO)


def test_too_much_rejected_stops_the_run_and_is_listed(w2v, micro, tmp_path):
    write_audio(tmp_path / "audio" / "good.wav", speech(9000))
    for name in "abc":
        (tmp_path / "audio" / f"{name}.wav").write_text("not found")
    message = w2v.refuses(*micro, "data=audio")
    assert '75% of the audio in audio is rejected. The commonest reason is "not audio"' in message
    assert len((tmp_path / "run" / "rejected.tsv").read_text().splitlines()) == 4
    w2v(*micro, "data=audio", "loader.max_rejected_share=0.8")


def test_idle_threads_spin_briefly(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    done = run("check", "--help", env={"OMP_DISPLAY_ENV": "verbose"})
    if "GOMP_SPINCOUNT" not in done.stdout + done.stderr:
        pytest.skip("this torch does not use GNU OpenMP")
    assert "GOMP_SPINCOUNT = '3000'" in done.stdout + done.stderr


@pytest.mark.parametrize("chosen", [("GOMP_SPINCOUNT", "7"), ("OMP_WAIT_POLICY", "passive")])
def test_idle_threads_wait_as_the_user_chose(chosen, monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    assert "GOMP_SPINCOUNT" in tuned_environment()
    monkeypatch.setenv(*chosen)
    assert "GOMP_SPINCOUNT" not in tuned_environment()


@pytest.mark.parametrize(
    "words", ["train augment.noise", "train units", "units km", "align text", "probe plot"]
)
def test_every_kind_of_path_is_quoted_for_hydra(words, w2v):
    command, key = words.split()
    assert "bruit (é) {0..9}" in w2v(command, f"{key}=bruit (é) {{0..9}}", "--cfg", "job")


def test_a_muted_rank_stays_so_after_muting_itself_again(capfd):
    with muted():
        with muted():
            pass
        logging.getLogger("w2v").info("again")
    assert "again" not in capfd.readouterr().out
