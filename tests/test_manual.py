"""The manual's commands and programs run as written, but for tiny models and few updates."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pympi
import pytest

import w2v as package
from tests.checkpoints.published import save_variant
from tests.data.test_annotations import write_interview
from tests.helpers import REPO, run, shared, smallest, write_audio
from w2v.commands import COMMANDS
from w2v.data.audio.read import read_audio
from w2v.data.scan import scan
from w2v.registry import TASKS

PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.M | re.S)
TINY = {
    "hf:facebook/w2v-bert-2.0": "bert",
    "hf:facebook/wav2vec2-base-960h": "english",
    "model=wav2vec2_base": shlex.join(smallest("wav2vec2")),
    "trainer.devices=8": "",
    "layer=block.13 clusters=256": "layer=block.1 clusters=8",
    "clusters=100": "clusters=8",
    "evaluate.data=": "evaluate.layer=c evaluate.data=",
    "python examples/": f"python {REPO}/examples/",
}
SHORT = {
    "train": ["trainer.max_updates=3", "trainer.batch_seconds=2", "trainer.device=cpu"],
    "finetune": ["trainer.max_updates=3", "trainer.device=cpu"],
    "evaluate": ["layer=c"],
    "doctor": ["trial_seconds=0.1", "trainer.device=cpu"],
}


@pytest.fixture
def files(spoken, tmp_path):
    """Those that the pages name."""
    shutil.copytree(spoken.parent, "audio", ignore=shutil.ignore_patterns("*.tsv"))
    utterances = list(scan(str(spoken)))
    for name, part in {"train": utterances[:18], "dev": utterances[18:]}.items():
        rows = "".join(f"{utterance.path}\t{utterance.text}\n" for utterance in part)
        Path(f"{name}.tsv").write_text(f"path\ttext\n{rows}")
        Path("labels.tsv" if name == "train" else "more-labels.tsv").write_text(
            f"path\tlabel\n{rows}"
        )
    write_audio(Path("talk.wav").absolute(), np.concatenate([read_audio(u) for u in utterances]))
    write_audio(tmp_path / "noise" / "hiss.wav", np.random.default_rng(0).normal(0, 0.1, 16_000))
    Path("calls.csv").write_text("clip,begin,until\ntalk.wav,0,900\ntalk.wav,900,2000\n")
    write_interview(Path("sessions/talk.eaf"), Path("talk.wav").absolute().as_uri())
    Path("annotated").mkdir()
    for utterance in utterances:
        eaf = pympi.Eaf()
        eaf.add_linked_file(Path(utterance.path).as_uri())
        eaf.add_tier("tx@Jo")
        eaf.add_annotation("tx@Jo", 0, len(read_audio(utterance)) // 16, utterance.text)
        eaf.to_file(f"annotated/{utterance.id}.eaf")
    for name in ("talk.txt", "books.txt"):
        Path(name).write_text("\n".join(f"{u.text.capitalize()}." for u in utterances))
    yield
    TASKS.pop("fill_in", None)


@pytest.fixture
def follow(w2v, files, trained, recognisers, tmp_path):
    """Runs a page's blocks, after supplying the models that it uses and does not make."""

    def follow(text):
        for real, tiny in TINY.items():
            text = text.replace(real, tiny)
        blocks = BLOCK.findall(text)
        code = "".join(block for _, block in blocks)
        Path("runs").mkdir()
        for name in ("runs/encoder", "runs/student", "runs/asr", "runs/demo"):
            if name in code and f"run_dir={name}\n" not in code.replace(" ", "\n"):
                is_encoder = name in ("runs/encoder", "runs/student")
                shutil.copytree(trained if is_encoder else recognisers("ctc"), name)
        if "runs/words" in code and "run_dir=runs/words" not in code:
            save_variant("hubert", tmp_path / "runs/words", "ForSequenceClassification")
        if "unlabelled=recordings" in code:  # real speech, because the VAD must find some
            Path("recordings").mkdir()
            shutil.copy(
                shared("data/librispeech/test-other/367/130732/367-130732-0000.flac"), "recordings"
            )
        if "bert" in code:
            save_variant("w2v-bert", tmp_path / "bert", "Model")
        if "align checkpoint=english" in code:  # which takes a recogniser that knows the words
            package.save(package.load(recognisers("ctc")), "english")
        elif "english" in code:
            save_variant("xls-r", tmp_path / "english")
        for language, block in blocks:
            run_block(language, block, w2v)

    return follow


def run_block(language, block, w2v):
    if language == "yaml":
        Path("mine.yaml").write_text(block)
    elif "register_task" in block:
        Path("my_task.py").write_text(block)
    elif language == "python":
        Path("program.py").write_text(block)
        if "my_task" in block:  # which registers for good
            run(program=["program.py"], forked=True)
        else:
            runpy.run_path("program.py")
    else:
        for line in block.splitlines():
            program, command, *arguments = shlex.split(line, comments=True)
            if program == "w2v":
                w2v(command, *arguments, *SHORT.get(command, []))
            else:
                run(*arguments, program=[command], forked=True)


@pytest.mark.starts_first
@pytest.mark.parametrize(
    "page",
    # test_distillation.py trains the task of extending.md until it has learnt.
    [page for page in PAGES if BLOCK.search(page.read_text()) and page.name != "extending.md"],
    ids=lambda page: str(page.relative_to(REPO)),
)
def test_the_examples_of_a_page_run(page, follow):
    follow(page.read_text())


@pytest.mark.forks  # so that every command runs once with real workers
def test_the_examples_in_help_run(follow, w2v):
    in_order = dict.fromkeys(["train", "finetune", *COMMANDS])
    examples = [re.search(r"For example: (.*\n)", w2v(name, "--help"))[1] for name in in_order]
    # The README's test reads the demo itself, which is far larger.
    script = "".join(examples).replace("data=demo", "data=train.tsv")
    follow(f"```sh\n{script.replace('align checkpoint=runs/demo', 'align checkpoint=runs/asr')}```")


def test_every_command_outside_the_results_is_in_a_block_that_runs():
    unmarked = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
    pages = {page.name: page.read_text() for page in PAGES if page.name != "results.md"}
    for name, text in pages.items():
        for language, block in unmarked.findall(text):
            assert language == "sh" or not re.search(r"^w2v \w+ \w+=", block, re.M), name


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
