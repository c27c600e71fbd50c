"""What people share holds no transcript and no absolute path. The run's folder keeps both."""

import shutil
import sys
from pathlib import Path

import torch

import w2v as package
from tests.checkpoints.published import save_variant
from tests.helpers import REPO, speech, write_audio
from w2v.checkpoints.folder import CheckpointWriter, latest_checkpoint
from w2v.checkpoints.native import Checkpoint

SECRET = "anna has flu"


def test_nothing_that_a_user_would_share_holds_a_transcript_or_a_path(w2v, trained, tmp_path):
    rows = [f"{write_audio(tmp_path / f'{n}.wav', speech(24000, n))}\t{SECRET}\n" for n in (0, 1)]
    Path("train.tsv").write_text("path\ttext\n" + rows[0])
    Path("dev.tsv").write_text("path\ttext\n" + rows[1])
    Path("lexicon.txt").write_text("flu f l u\n")
    save_variant("xls-r", tmp_path / "encoder", head="Model", num_hidden_layers=1)
    files = {"data": "train.tsv", "valid": "dev.tsv", "checkpoint": "encoder", "run_dir": "run"}
    paths = [f"{key}={tmp_path / name}" for key, name in files.items()]
    short = "trainer.max_updates=2", "trainer.save_every=1", "trainer.device=cpu"
    w2v("finetune", *paths, f"lexicon={tmp_path}/lexicon.txt", "recipe=full", *short)
    recogniser = package.load("run")
    assert recogniser.validation.texts == [SECRET]
    assert latest_checkpoint(Path("run")).config["task"]["lexicon"] == str(tmp_path / "lexicon.txt")

    shared = tmp_path / "shared"
    shutil.copytree("run/checkpoints", shared)
    shutil.copy(trained / "checkpoints" / "last.pt", shared / "pretrained.pt")
    package.save(recogniser, shared / "saved.pt")
    w2v("export", f"checkpoint={tmp_path}/run", "format=hf", f"out={shared}/hf")
    w2v("export", f"checkpoint={tmp_path}/run", "format=onnx", f"out={shared}/model.onnx")
    w2v("export", f"checkpoint={trained}", "format=fairseq", f"out={shared}/fairseq.pt")
    Path("all.tsv").write_text("path\ttext\n" + rows[0] + f"{tmp_path}/gone.wav\t{SECRET}\n")
    lenient = "max_rejected_share=1", "workers=1"
    w2v("prepare", f"data={tmp_path}/all.tsv", f"out={shared}/shards", *lenient)
    assert "gone.wav" in (shared / "shards" / "rejected.tsv").read_text()
    w2v("report", f"run_dir={tmp_path}/run", f"out={shared}/report.html")

    folders = [tmp_path.parent, trained.parent, REPO, Path(sys.prefix)]
    quoting = set()
    for file in filter(Path.is_file, shared.rglob("*")):
        contents = file.read_bytes()
        assert not [folder for folder in folders if bytes(folder) in contents], file
        if SECRET.encode() in contents:
            quoting.add(file.name)
    # A corpus is its transcripts, and the report says at its top that it quotes some.
    assert quoting == {"shard-000000.tar", "report.html"}

    for name in ("saved.pt", "best.pt"):
        copy = package.load(shared / name)
        assert copy.validation is None
        assert torch.equal(copy.log_prior, recogniser.validation.log_prior())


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
