import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import FINETUNE, REPO, rows_of, run
from w2v.training.alarms import ALARMS
from w2v.training.report.comparison import comparison_table
from w2v.training.report.records import read_run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_one_page_compares_runs_and_keeps_names_as_text(w2v, micro, corpus, trained, tmp_path):
    shutil.copytree(corpus, tmp_path / "audio")
    (tmp_path / "audio" / "<script>alert(1).wav").touch()
    w2v(*micro, "data=audio", "run_dir=<i>other", "optim.lr=0.01")
    rows = rows_of(tmp_path / "<i>other")
    rows[-1]["alarms"] = ["divergence"]
    (tmp_path / "<i>other" / "metrics.jsonl").write_text(
        "".join(json.dumps(r) + "\n" for r in rows)
    )

    out = w2v("report", f"run_dir=[<i>other,{trained}]")
    page = Page("<i>other/report.html")
    assert "<i>other: Diverged" in out
    assert not page.tags & {"script", "i", "link"}
    assert len(page.links) > 10
    assert all(link.startswith("data:image/") for link in page.links)
    for expected in (
        ALARMS["divergence"].advice,
        "Too short to judge",
        "<script>alert(1).wav",
        "optim.lr0.010.003",
        "Lengths: 13 utterances",
        "Features of u",
    ):
        assert expected in page.text


def test_a_sweep_is_checked_first_and_reported_as_one_table(w2v, micro):
    sweep = *micro, "-m", "trainer.max_updates=1", "loader.workers=0"
    message = w2v.refuses(*sweep, "task.num_negatives=2,0")
    assert "No job was started. Job 1 (task.num_negatives=0): The loss needs" in message
    assert "Job 1 (task=masked_contrastive)" in w2v.refuses(
        *sweep, "task=wav2vec,masked_contrastive"
    )
    assert not Path("run").exists()

    said = w2v(*sweep, "task=wav2vec,wav2vec_infonce", "seed=1,2")
    assert "Job 3 (task=wav2vec_infonce seed=2)" in said
    assert "No job was started. Job 1 (seed=3)" in w2v.refuses(*sweep, "seed=1,3")
    runs = [read_run(Path("run", job), job) for job in "0123"]
    header, first, second = comparison_table(runs)
    assert header == ["runs", "task", "seeds", "loss", "rank of c", "verdict"]
    assert first[:3] == ["0, 1", "wav2vec", "1, 2"] and second[1] == "wav2vec_infonce"
    losses = [rows_of(Path("run", job))[-1]["valid_loss"] for job in "01"]
    assert first[3] == f"{np.mean(losses):.3f} \u00b1 {np.std(losses, ddof=1):.3f}"
    assert first[3] in w2v("report", "run_dir=run")
    assert "".join(first) in Page("run/report.html").text


@pytest.mark.optin
def test_a_sweep_runs_under_submitit(w2v, micro, tmp_path):
    sweep = *micro, "-m", "hydra/launcher=submitit_local", "seed=1,2", "trainer.max_updates=2"
    run(*sweep, cwd=tmp_path, forked=False)
    assert "1, 2" in w2v("report", "run_dir=run")
    failed = run(*sweep, "run_dir=other", "min_seconds=9", cwd=tmp_path, status=1)
    assert "error: Job 0 (seed=1)" in failed.stderr


def test_a_run_without_a_checkpoint_or_a_whole_last_line(w2v, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"update": 13, "lo')
    assert "At update 12" in w2v("report", "run_dir=run", "out=page.html")
    assert "No feature picture" in Page("page.html").text
    assert "not a run folder" in w2v.refuses("report", "run_dir=.")


def test_the_page_holds_no_absolute_path_and_says_that_it_quotes_transcripts(w2v, spoken, tmp_path):
    rows = [*spoken.read_text().splitlines()[1:], "gone.wav\tONE"]
    listing = tmp_path / "my lists" / "all.tsv"
    listing.parent.mkdir()
    listing.write_text("path\ttext\n" + "".join(f"{spoken.parent}/{row}\n" for row in rows))
    w2v(
        "finetune", f"data={listing}", f"run_dir={tmp_path}/run", *FINETUNE, "trainer.max_updates=1"
    )
    w2v("report", f"run_dir={tmp_path}/run")
    page = (tmp_path / "run" / "report.html").read_text()
    assert "gone.wav" in page and "all.tsv" in page and "my lists" not in page
    assert str(tmp_path.parent) not in page and str(spoken.parent) not in page
    assert page.index("quotes transcripts") < page.index("<h2>")


@pytest.mark.parametrize("release", ["v1", "v3"])
def test_the_runs_of_earlier_releases_get_a_report(release, w2v):
    folders = [REPO / "tests/released" / release / "runs" / name for name in ("wav2vec", "ctc")]
    for folder in folders:
        shutil.copytree(folder, folder.name)
    said = w2v("report", "run_dir=[wav2vec,ctc]")
    assert said.count("At update 3: loss") == 2 and "WER" in said
    assert "Word error rate" in Page("wav2vec/report.html").text
