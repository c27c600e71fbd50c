import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

from tests.helpers import FINETUNE, rows_of
from w2v.training.alarms import ALARMS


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
    assert "<i>other: Needs attention" in out
    assert not page.tags & {"script", "i", "link"}
    assert len(page.links) > 10
    assert all(link.startswith("data:image/") for link in page.links)
    for expected in (
        ALARMS["divergence"].advice,
        "Too early to tell",
        "<script>alert(1).wav",
        "optim.lr0.010.003",
        "Lengths: 13 utterances",
        "Features of u",
    ):
        assert expected in page.text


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
