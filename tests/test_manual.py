"""The guides' commands and programs run as written, but for tiny models and few updates."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import w2v as package
from tests.checkpoints.published import save_variant
from tests.helpers import REPO, run, smallest, write_audio
from w2v.data.audio.read import read_audio
from w2v.data.scan import scan
from w2v.errors import HAS_BEAM_WHEELS
from w2v.registry import TASKS

DOCS = REPO / "docs"
PAGES = [REPO / "README.md", *DOCS.rglob("*.md")]
# Later guides use what earlier ones made.
SEQUENCES = {
    "readme": ["../../README"],
    "recognising": ["recogniser", "deploying"],
    "pre-training": ["pretraining", "objective"],
    "using": ["features", "aligning"],
}
TINY = {
    "hf:facebook/w2v-bert-2.0": "bert",
    "hf:facebook/wav2vec2-base-960h": "english",
    "model=wav2vec2_base": shlex.join(smallest("wav2vec2")),
    "trainer.devices=8": "",
    "layer=block.13 clusters=256": "layer=block.1 clusters=8",
    "python examples/": f"python {REPO}/examples/",
}
SHORT = {
    "train": ["trainer.max_updates=3", "trainer.batch_seconds=2", "trainer.device=cpu"],
    "finetune": ["trainer.max_updates=3", "trainer.device=cpu"],
    "doctor": ["trial_seconds=0.1", "trainer.device=cpu"],
}


@pytest.fixture
def files(w2v, spoken, tmp_path):
    """Those that the guides name."""
    shutil.copytree(spoken.parent, "audio", ignore=shutil.ignore_patterns("*.tsv"))
    utterances = list(scan(str(spoken)))
    for name, part in {"train": utterances[:18], "dev": utterances[18:]}.items():
        rows = "".join(f"{utterance.path}\t{utterance.text}\n" for utterance in part)
        Path(f"{name}.tsv").write_text(f"path\ttext\n{rows}")
        Path("labels.tsv" if name == "train" else "more-labels.tsv").write_text(
            f"path\tlabel\n{rows}"
        )
    write_audio(Path("talk.wav").absolute(), np.concatenate([read_audio(u) for u in utterances]))
    for name in ("talk.txt", "books.txt"):
        Path(name).write_text("\n".join(f"{u.text.capitalize()}." for u in utterances))
    save_variant("w2v-bert", tmp_path / "bert", "Model")
    save_variant("xls-r", tmp_path / "english")
    yield
    TASKS.pop("fill_in", None)


def sequence_cases():
    """Where the beam search has no wheels, a guide that uses it still runs, without `lm=`."""
    for name, guides in SEQUENCES.items():
        texts = [(DOCS / "guides" / f"{guide}.md").read_text() for guide in guides]
        uses_lm = any(re.search(r"^w2v .* lm=", text, re.M) for text in texts)
        yield pytest.param(guides, True, id=name, marks=[pytest.mark.beam] if uses_lm else [])
        if uses_lm and not HAS_BEAM_WHEELS:
            yield pytest.param(guides, False, id=f"{name} without lm")


@pytest.mark.starts_first
@pytest.mark.parametrize(("guides", "keeps_lm"), list(sequence_cases()))
def test_the_guides_run(guides, keeps_lm, w2v, files, recognisers):
    for guide in guides:
        text = (DOCS / "guides" / f"{guide}.md").read_text()
        if not keeps_lm:
            text = re.sub(r" lm=\S+", "", text)
        if guide == "aligning":  # which takes a recogniser that knows the words
            shutil.rmtree("english")
            package.save(package.load(recognisers("ctc")), "english")
        for real, tiny in TINY.items():
            text = text.replace(real, tiny)
        blocks = re.findall(r"^```(sh|python)\n(.*?)^```", text, re.M | re.S)
        assert blocks
        for language, block in blocks:
            if "register_task" in block:
                Path("my_task.py").write_text(block)
            elif language == "python":
                Path("program.py").write_text(block)
                if "my_task" in block:  # which registers for good
                    run(program=["program.py"], forked=True)
                else:
                    runpy.run_path("program.py")
            else:
                for program, command, *arguments in map(shlex.split, block.splitlines()):
                    if program == "w2v":
                        w2v(command, *arguments, *SHORT.get(command, []))
                    else:
                        run(*arguments, program=[command], forked=True)


def test_every_guide_is_run():
    names = {path.stem for path in (DOCS / "guides").iterdir()}
    assert names < {guide for guides in SEQUENCES.values() for guide in guides}


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_users_pages_name_no_test():
    assert [page.name for page in PAGES if re.search(r"`test_\w+`", page.read_text())] == []
