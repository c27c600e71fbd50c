"""What people share holds no transcript and no absolute path. The run's folder keeps both."""

import shutil
from pathlib import Path

import torch

import w2v as package
from tests.helpers import FINETUNE, speech, write_audio
from w2v.checkpoints.folder import CheckpointWriter, latest_checkpoint
from w2v.checkpoints.native import Checkpoint

SECRET = "anna has flu"


def test_checkpoints_and_saved_models_hold_no_transcript_and_no_path(w2v, tmp_path):
    rows = [f"{write_audio(tmp_path / f'{n}.wav', speech(24000, n))}\t{SECRET}\n" for n in (0, 1)]
    Path("train.tsv").write_text("path\ttext\n" + rows[0])
    Path("dev.tsv").write_text("path\ttext\n" + rows[1])
    Path("lexicon.txt").write_text("flu f l u\n")
    files = {"data": "train.tsv", "valid": "dev.tsv", "lexicon": "lexicon.txt", "run_dir": "run"}
    paths = [f"{key}={tmp_path / name}" for key, name in files.items()]
    w2v("finetune", *paths, *FINETUNE, "trainer.max_updates=2", "trainer.save_every=1")
    trained = package.load("run")
    assert trained.validation.texts == [SECRET]
    assert latest_checkpoint(Path("run")).config["task"]["lexicon"] == str(tmp_path / "lexicon.txt")

    package.save(trained, "saved.pt")
    for file in [Path("saved.pt"), *Path("run/checkpoints").glob("*.pt")]:
        contents = file.read_bytes()
        assert SECRET.encode() not in contents and bytes(tmp_path) not in contents, file
    for file in ("saved.pt", shutil.copy("run/checkpoints/best.pt", "copied.pt")):
        shared = package.load(file)
        assert shared.validation is None
        assert torch.equal(shared.log_prior, trained.validation.log_prior())


def test_a_private_part_lives_as_long_as_its_checkpoint(tmp_path):
    writer = CheckpointWriter(tmp_path / "checkpoints", keep=1)
    data = ["https://me:secret@example.org/list.tsv?signature=1", "relative/list.tsv"]
    config = {"model": {}, "task": {"word_separator": "/"}, "data": data}
    for update in (1, 2, 3):
        writer.save(Checkpoint(config, {}, update=update, validation={"n": update}), update == 1)
    writer.finish()
    writer.close()
    assert len(list((tmp_path / "private").iterdir())) == 2
    for name, update in (("best.pt", 1), ("last.pt", 3)):
        checkpoint = Checkpoint.read(writer.folder / name)
        assert (checkpoint.config, checkpoint.validation) == (config, {"n": update})
    shutil.rmtree(tmp_path / "private")
    alone = Checkpoint.read(writer.folder / "last.pt")
    assert alone.config == config | {"data": ["list.tsv", "relative/list.tsv"]}
