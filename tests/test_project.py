"""The package as it is shipped, and the layout that docs/architecture.md describes."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import w2v as package
from tests.helpers import MICRO, REPO, rows_of, run

LEVELS = [
    {"errors", "settings", "progress", "files", "stored", "hardware"},
    {"ops"},
    {"models", "data"},
    {"text"},
    {"tasks", "checkpoints"},
    {"train", "features"},
    {"report"},
    {"cli"},
    {"__init__", "__main__"},
]


def test_the_wheel_works_from_any_folder(corpus, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=REPO, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    sources = run("report", "--info", "searchpath", **options).stdout
    assert f"{tmp_path}/site/w2v/configs" in sources
    run("train", f"data={corpus}", "run_dir=run", *MICRO, "trainer.max_updates=1", **options)
    assert rows_of(tmp_path / "run")[0]["loss"] > 0


def test_the_readmes_script_takes_a_folder_and_overrides(corpus, tmp_path):
    # An environment that is marked as installed, so the script goes straight to training.
    (tmp_path / "venv").mkdir()
    (tmp_path / "venv" / "bin").symlink_to(Path(sys.executable).parent)
    shutil.copy(REPO / "pyproject.toml", tmp_path / "venv" / "installed-base")
    command = [REPO / "scripts" / "train.sh", corpus, *MICRO, "trainer.max_updates=2"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"W2V_VENV": "venv"}, check=True)
    assert len(rows_of(tmp_path / "runs" / f"wav2vec_tiny-{corpus.name}")) == 2


def test_the_manuals_new_task_trains(corpus, tmp_path):
    section = (REPO / "docs" / "architecture.md").read_text().split("## Add a task")[1]
    for folder in ("w2v", "configs"):
        shutil.copytree(REPO / folder, tmp_path / folder)
    files = re.findall(r"`([\w/]+\.(?:py|yaml))`:\n\n```\w+\n(.*?)```", section, re.S)
    assert len(files) == 3
    for name, code in files:
        with (tmp_path / name).open("a") as file:
            file.write(code)
    arguments = f"data={corpus}", "run_dir=run", "task=predictive", "trainer.max_updates=40"
    run("train", *MICRO, *arguments, cwd=tmp_path)
    losses = [row["loss"] for row in rows_of(tmp_path / "run")]
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])


def test_imports_point_one_way_and_only_the_command_line_uses_hydra():
    level = {name: number for number, names in enumerate(LEVELS) for name in names}
    for path in (REPO / "w2v").rglob("*.py"):
        own, source = path.relative_to(REPO / "w2v").parts[0].removesuffix(".py"), path.read_text()
        for imported in re.findall(r"from w2v\.(\w+)", source):
            assert imported == own or level[imported] < level[own] or not level[imported], path
        assert own == "cli" or not re.search(r"(from|import) hydra", source), path


def test_the_manual_lists_the_public_api_and_cites_real_tests():
    api = (REPO / "docs" / "api.md").read_text()
    assert all(getattr(package, name) and f"w2v.{name}" in api for name in package.__all__)
    tests = "".join(path.read_text() for path in (REPO / "tests").rglob("test_*.py"))
    cited = re.findall(
        r"`(test_\w+)`", "".join(p.read_text() for p in (REPO / "docs").glob("*.md"))
    )
    assert len(cited) > 20
    assert [name for name in cited if f"def {name}(" not in tests] == []
