"""The package as it is shipped, and the layout that docs/contributing/architecture.md describes."""

import ast
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import w2v as package
from tests.helpers import MICRO, REPO, rows_of, run

# Each imports only from those before it.
ORDER = "errors registry migrations utils ops models data text decoding tasks checkpoints inference"
ORDER += " evaluation training recipes config commands api testing cli __init__ __main__"


def test_the_wheel_works_from_any_folder(corpus, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=REPO, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site" / "w2v" / "py.typed").exists()
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    sources = run("report", "--info", "searchpath", **options).stdout
    assert f"{tmp_path}/site/w2v/configs" in sources
    run("train", f"data={corpus}", "run_dir=run", *MICRO, "trainer.max_updates=1", **options)
    assert rows_of(tmp_path / "run")[0]["loss"] > 0


def test_the_readmes_script_takes_a_folder_and_overrides(corpus, tmp_path):
    # An environment that is marked as installed, so the script goes straight to training.
    (tmp_path / "venv").mkdir()
    (tmp_path / "venv" / "bin").symlink_to(Path(sys.executable).parent)
    installed = (REPO / "pyproject.toml").read_text() + (REPO / "constraints.txt").read_text()
    (tmp_path / "venv" / "installed-base").write_text(installed)
    command = [REPO / "scripts" / "train.sh", corpus, *MICRO, "trainer.max_updates=2"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"W2V_VENV": "venv"}, check=True)
    assert len(rows_of(tmp_path / "runs" / f"wav2vec_tiny-{corpus.name}")) == 2


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_the_constraints_pin_every_dependency_within_its_bounds(python):
    def for_this_python(lines):
        versions = {"python_version": python, "python_full_version": f"{python}.0"}
        requirements = map(Requirement, lines)
        return [r for r in requirements if not r.marker or r.marker.evaluate(versions)]

    lines = (REPO / "constraints.txt").read_text().splitlines()[1:]
    pins = {pin.name: str(pin.specifier).removeprefix("==") for pin in for_this_python(lines)}
    project = (REPO / "pyproject.toml").read_text()
    declared = project.split("\ndependencies =")[1].split("[project.scripts]")[0]
    for wanted in for_this_python(re.findall(r'"(.*?)"', declared)):
        assert wanted.name == "w2v" or pins[wanted.name.lower()] in wanted.specifier, wanted
    # The V100's torch brings other versions of these.
    assert not [name for name in pins if name.startswith(("nvidia-", "cuda-", "triton"))]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_and_hydra_stays_at_the_top():
    order = ORDER.split()
    for path in (REPO / "w2v").rglob("*.py"):
        own = path.relative_to(REPO / "w2v").parts[0].removesuffix(".py")
        for top, second, *_ in (f"{name}.".split(".") for name in imports_of(path)):
            assert top != "w2v" or order.index(second) <= order.index(own), path
            assert top != "hydra" or own in ("config", "cli"), path


def test_the_all_extra_has_every_other():
    text = (REPO / "pyproject.toml").read_text()
    declared = set(
        re.findall(r"^(\w+) = \[", text.split("dependencies]")[1].split("[project.")[0], re.M)
    )
    (everything,) = re.findall(r'^all = \["w2v\[(.*)\]"\]', text, re.M)
    assert set(everything.split(",")) == declared - {"all", "dev"}


def test_the_manual_lists_the_public_api():
    api = "".join(page.read_text() for page in (REPO / "docs").glob("*.md"))
    assert all(getattr(package, name) and f"w2v.{name}" in api for name in package.__all__)
