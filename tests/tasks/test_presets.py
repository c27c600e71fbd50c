"""A preset that bears a paper's name is that recipe, and fine-tuning takes nothing from it."""

import functools

import pytest

from tests.helpers import REPO
from w2v.api import resolve
from w2v.config.given import CONFIGS

# The seconds on each GPU, the GPUs, and the updates.
SOURCES = {
    "wav2vec_base": (1_500_000 / 16_000, 8, 400_000),
    "wav2vec_large": (1_500_000 / 16_000, 16, 400_000),
    "vq_wav2vec_gumbel": (300_000 / 16_000, 16, 400_000),
    "vq_wav2vec_kmeans": (300_000 / 16_000, 16, 400_000),
    "wav2vec2_base": (1_400_000 / 16_000, 64, 400_000),
    "wav2vec2_large": (1_200_000 / 16_000, 128, 1_000_000),
    "hubert_base": (1_400_000 / 16_000, 32, 400_000),
    "hubert_large": (900_000 / 16_000, 128, 400_000),
    "best_rq_base": (2 * 400, 8, 300_000),
    "dinosr_base": (3_800_000 / 16_000, 16, 400_000),
    "spidr_base": (3_800_000 / 16_000, 16, 400_000),
    "data2vec2_base": (1_000_000 / 16_000, 8, 400_000),
    "data2vec2_large": (320_000 / 16_000, 48, 600_000),
    "conformer_small": (16 * 16, 125, 400_000),
    "conformer_medium": (16 * 16, 125, 400_000),
    "conformer_large": (16 * 16, 125, 400_000),
}
FILES = (CONFIGS / "model").rglob("*.yaml")
NAMES = {path.relative_to(CONFIGS / "model").with_suffix("").as_posix() for path in FILES}
OTHERS = sorted(NAMES - {*SOURCES, "published/recipe"})


@functools.cache
def preset(name, command="train"):
    return resolve(command, {"model": name, "data": "audio"}).values


@pytest.mark.parametrize("name", SOURCES)
def test_a_papers_preset_has_its_whole_batch_and_knows_its_hours(name):
    seconds, gpus, updates = SOURCES[name]
    trainer = preset(name)["trainer"]
    assert (trainer["batch_seconds"], trainer["max_updates"]) == (seconds * gpus, updates)
    assert trainer["paper_hours"] == round(seconds * gpus * updates / 3600)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_preset_has_no_paper_and_a_modest_batch(name):
    trainer = preset(name)["trainer"]
    assert trainer["paper_hours"] is None
    assert trainer["batch_seconds"] < 100


def test_the_manuals_table_has_each_presets_batch_and_cost():
    lines = (REPO / "docs" / "presets.md").read_text().splitlines()
    rows = [line[:-2].split(" | ") for line in lines if line[:3] == "| `" and line.count("|") == 6]
    table = {row[0].strip("|` "): row[2:5] for row in rows}
    assert set(table) == {name for name in NAMES if "/" not in name} - {"log_mel"}
    for name, cells in table.items():
        trainer = preset(name)["trainer"]
        seconds, updates = trainer["batch_seconds"], trainer["max_updates"]
        assert cells == [f"{seconds:,g} s", f"{updates:,}", f"{seconds * updates / 3600:,.0f}"]


@pytest.mark.parametrize("size", ["small", "medium", "large"])
def test_a_conformers_peak_rate_is_that_of_nemos_noam_schedule(size):
    settings = preset(f"conformer_{size}")
    peak = 5 * (settings["model"]["width"] * 25_000) ** -0.5
    assert settings["optim"]["lr"] == pytest.approx(peak, rel=0.003)


@pytest.mark.parametrize("name", ["wav2vec2_base", "hubert_base", "conformer_small"])
def test_fine_tuning_takes_no_part_of_a_pre_training_recipe(name):
    theirs, plain = preset(name, "finetune"), preset("log_mel", "finetune")
    for group in ("task", "optim", "trainer"):
        assert theirs[group] == plain[group]
