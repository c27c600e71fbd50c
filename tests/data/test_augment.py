"""Noise, rooms, another speaker and speed: what they do to audio, and to a run."""

import numpy as np
import pytest

from tests.helpers import (
    FINETUNE,
    assert_same_run,
    make_task,
    rows_of,
    run,
    shared,
    smallest,
    write_audio,
)
from w2v.data.audio.read import read_audio
from w2v.data.augment import NOISE, ROOMS, AugmentConfig, Augmenter, reverberate
from w2v.data.loader import read_piece
from w2v.data.plan import Piece
from w2v.data.scan import scan
from w2v.data.selection import Limits, select


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    rng = np.random.default_rng(0)
    write_audio(folder / "noise" / "short.wav", 0.1 * rng.standard_normal(3000))
    write_audio(folder / "noise" / "long.wav", 0.1 * rng.standard_normal((44_100, 2)), 22_050)
    write_audio(folder / "noise" / "silent.wav", np.zeros(16_000))
    echo = np.zeros(4000)
    echo[[1600, 2400]] = -0.8, 0.2
    write_audio(folder / "rooms" / "late.wav", echo)
    return folder


def examples(corpus, clips, seeds=20, **settings):
    """Each with the example that the same piece gives without augmentation."""
    task = make_task({"name": "best_rq", "codebook_size": 8}, "convnet")
    index = scan(str(corpus))
    indexes = {key: scan(str(clips / key.split(".")[1])) for key in (NOISE, ROOMS)}
    config = AugmentConfig(**{"noise_prob": 0, "room_prob": 0} | settings)
    augmenter = Augmenter(config, indexes, select(index, task, Limits(16_000)))
    for seed in range(seeds):
        piece = Piece.of(index, len(index) - 1, 16_000, (seed,))
        yield read_piece(task, piece, 640, augmenter), read_piece(task, piece, 640)


def snr(example):
    return 10 * np.log10(example.clean.var() / (example.audio - example.clean).var())


def test_noise_is_added_at_the_drawn_level_and_changes_no_other_draw(corpus, clips):
    pairs = list(examples(corpus, clips, noise_prob=1, noise_snr=[5, 15]))
    levels = [snr(noisy) for noisy, _ in pairs]
    assert 4.99 < min(levels) < 7 and 13 < max(levels) < 15.01
    for noisy, plain in pairs:
        assert noisy.audio.dtype == np.float32
        np.testing.assert_equal((noisy.clean, noisy.extras), (plain.audio, plain.extras))
    some = [noisy.clean is not None for noisy, _ in examples(corpus, clips, 100, noise_prob=0.3)]
    assert 20 <= sum(some) <= 40


def test_another_speaker_covers_at_most_half(corpus, clips):
    for mixed, _ in examples(corpus, clips, speaker_prob=1, speaker_snr=[0, 0]):
        where = np.flatnonzero(mixed.audio != mixed.clean)
        assert 0 < where[-1] - where[0] < 8000


def test_a_rooms_delay_does_not_shift_the_audio(corpus, clips):
    ((heard, plain),) = examples(corpus, clips, 1, room_prob=1)
    expected = -0.8 * plain.audio + 0.2 * np.pad(plain.audio, (800, 0))[:-800]
    expected *= plain.audio.std() / expected.std()
    np.testing.assert_allclose(heard.audio, expected, atol=1e-3)


def test_real_rooms_keep_a_click_in_its_place():
    click = np.zeros(16_000, np.float32)
    click[5000] = 1
    for room in scan(str(shared("data/rir"))):
        assert np.abs(reverberate(click, read_audio(room, 32_000))).argmax() == 5000


def test_speed_moves_the_pitch_and_never_lengthens_a_crop(tmp_path, clips):
    write_audio(tmp_path / "tone.wav", 0.5 * np.sin(np.arange(40_000) * 2 * np.pi / 16))
    speeds = set()
    for played, _ in examples(tmp_path, clips, speeds=[0.8, 1.25]):
        speed = played.utterance.speed
        speeds.add(speed)
        assert len(played.audio) == min(16_000, 16_000 / speed)
        hertz = np.abs(np.fft.rfft(played.audio, 16_000)).argmax()
        assert hertz == pytest.approx(1000 * speed, abs=2)
        assert len(played.extras["mask"]) == (len(played.audio) + 159) // 640
    assert speeds == {0.8, 1.25}


def test_an_augmented_run_is_the_same_after_a_resume_on_two_ranks(w2v, corpus, clips, tmp_path):
    plain = [
        "train",
        f"data={corpus}",
        f"valid={corpus}",
        "allow_overlap=true",
        *smallest("convnet"),
    ]
    plain += ["trainer.max_updates=6", "optim.decay_updates=6"]
    added = [f"augment.noise={clips}/noise", f"augment.rooms={clips}/rooms"]
    added += ["augment.speaker_prob=0.5", "augment.speeds=[0.9,1.1]"]
    assert "noise in 50%, at 0 to 20 dB, from 3 clips" in w2v(*plain, *added, "run_dir=whole")
    w2v(*plain, *added, "run_dir=halves", "trainer.max_updates=3")
    assert "began with augment.noise=" in w2v.refuses(*plain, *added[1:], "run_dir=halves")
    run(*plain, *added, "run_dir=halves", "trainer.devices=2", cwd=tmp_path)
    assert_same_run(tmp_path / "halves", tmp_path / "whole", 1e-3)

    # Weights that hardly move: training hears the difference, and validation does not.
    still = ["optim.lr=1e-9", "optim.min_lr=0", "optim.warmup_updates=0"]
    w2v(*plain, *still, "run_dir=plain")
    w2v(*plain, *still, *added, "run_dir=added")
    ours, theirs = (rows_of(tmp_path / name)[-1] for name in ("added", "plain"))
    assert ours["valid_loss"] == pytest.approx(theirs["valid_loss"], rel=1e-5)
    assert ours["loss"] != pytest.approx(theirs["loss"], rel=1e-4)


def test_a_frozen_encoder_says_that_it_cannot_cache_augmented_audio(w2v, trained, spoken, clips):
    command = ["finetune", f"data={spoken}", *FINETUNE, "trainer.max_updates=24", "task.layer=c"]
    command += [f"augment.noise={clips}/noise"]
    out = w2v(*command, f"checkpoint={trained}", "run_dir=run")
    assert "a cache cannot hold audio that augmentation changes" in out
    assert "Running the frozen encoder once" not in out
    w2v("extract", f"checkpoint={trained}", f"data={spoken}", "out=features")
    assert "holds no augmented audio" in w2v.refuses(*command, "features=features", "run_dir=other")


def test_unusable_clips_and_settings_are_refused(w2v, corpus, tmp_path):
    command = ["train", f"data={corpus}", *smallest("convnet"), "trainer.max_updates=2"]
    write_audio(tmp_path / "silent" / "a.wav", np.zeros(8000))
    message = w2v.refuses(*command, "augment.noise=silent", "augment.noise_prob=1")
    assert "augment.noise" in message and "a.wav" in message
    (tmp_path / "silent" / "a.wav").write_text("no audio")
    assert "Nothing in augment.rooms can be used" in w2v.refuses(*command, "augment.rooms=silent")
    assert "[lowest,highest]" in w2v.refuses(*command, "augment.noise_snr=[20,0]")
    assert "from 0.5 to 2" in w2v.refuses(*command, "augment.speeds=[90,110]")
