import os
import shutil
import subprocess

import numpy as np
import pytest
import soundfile as sf
import torch
import torchaudio

from tests.helpers import assert_near, need, shared, speech, write_audio
from w2v.data.audio import resample
from w2v.data.audio.read import read_audio, read_header, read_or_reject
from w2v.data.scan import scan
from w2v.data.utterance import Reject, Utterance, kind_of


def read(path, *crop, **fields):
    return read_or_reject(Utterance("u", str(path), **fields), *crop)


@pytest.fixture
def ffmpeg():
    need(shutil.which("ffmpeg"), "needs ffmpeg on PATH")
    return lambda *arguments: subprocess.run(["ffmpeg", "-v", "error", *arguments], check=True)


def test_one_utterance_in_every_container(ffmpeg):
    folder = shared("data/containers/speech")
    clean, index = read(folder / "pcm16.wav"), scan(str(folder))
    assert len(index) == 22
    for utterance, samples in zip(index, index.samples, strict=True):
        audio = read_audio(utterance)
        assert len(audio) == pytest.approx(39760, abs=1100), utterance.path
        assert len(audio) == samples
        assert np.corrcoef(audio[:39760], clean[: len(audio)])[0, 1] > 0.9, utterance.path


def test_other_projects_test_files(ffmpeg):
    index = scan([str(shared(f"data/containers/{name}")) for name in ("scipy", "lhotse")])
    cut = [row for row in index if "early-eof" in row.id or "incomplete" in row.id]
    assert [kind_of(row.problem) for row in cut] == ["truncated or corrupt"] * 3
    assert all(len(read_audio(row)) for row in index if row not in cut)


def test_the_decoded_length_wins_over_an_mp3s_estimate():
    path = shared("data/containers/lhotse/common_voice_en_651325.mp3")
    whole = read(path)
    assert len(whole) == (read_header(str(path)).frames - 198) / 3
    assert_near(read(path, 8000, len(whole))[100:], whole[-7900:], 1e-3)


def test_ffmpeg_reads_what_soundfile_cannot_and_is_asked_for_when_absent(
    ffmpeg, tmp_path, monkeypatch
):
    source, path = write_audio(tmp_path / "a.wav", speech(40000)), tmp_path / "-a: b.m4a"
    ffmpeg("-i", source, "-c:a", "alac", "-movflags", "+faststart", f"file:{path}")
    assert read_header(str(path)).frames == 40000
    np.testing.assert_array_equal(read(path, 8000, 16000), read(source, 8000, 16000))
    (tmp_path / "cut.m4a").write_bytes(path.read_bytes()[:-9000])
    assert kind_of(read(tmp_path / "cut.m4a").reason) == "truncated or corrupt"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install ffmpeg" in read(path).reason


def test_ffmpeg_does_not_follow_a_playlist(ffmpeg, tmp_path):
    write_audio(tmp_path / "other.wav", speech(8000))
    (tmp_path / "a.m4a").write_text("ffconcat version 1.0\nfile other.wav\n")
    assert kind_of(read(tmp_path / "a.m4a").reason) == "not audio"


@pytest.mark.parametrize("kind", ["WAV", "RF64", "W64", "AIFF", "AU", "NIST", "FLAC", "OGG", "MP3"])
def test_a_cut_file_is_rejected_by_the_scan(kind, tmp_path):
    path = tmp_path / "a.wav"  # the name does not matter
    sf.write(path, speech(80000), 16000, format=kind)
    assert len(read(path)) == 80000
    os.truncate(path, path.stat().st_size * 2 // 3)
    assert kind_of(scan(str(path))[0].problem) == "truncated or corrupt"


@pytest.mark.parametrize("size", [b"\xff\xff\xff\xff", b"\x00\xf0\xff\x7f", b"\0\0\0\0"])
def test_a_streamed_wav_with_a_placeholder_size_is_whole(size, ffmpeg, tmp_path):
    path = write_audio(tmp_path / "a.wav", speech(9000))
    clean, raw = read(path), path.read_bytes()
    path.write_bytes(raw[:4] + size + raw[8:40] + size + raw[44:])
    np.testing.assert_array_equal(read(path), clean)


@pytest.mark.parametrize(
    ("value", "kind"), [(np.nan, "not finite"), (-np.inf, "not finite"), (2.0**32, "absurd scale")]
)
def test_a_file_that_goes_bad_halfway_loses_only_those_crops(value, kind, tmp_path):
    audio = speech(16000)
    audio[12000] = value
    path = write_audio(tmp_path / "a.wav", audio, subtype="FLOAT")
    assert kind_of(read(path).reason) == kind_of(read(path, 8000, len(audio) - 9000).reason) == kind
    np.testing.assert_array_equal(read(path, 8000, 0), audio[:8000])


def test_other_bad_files_get_their_reasons(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "not audio.wav").write_text("<html>Not found</html>")
    write_audio(tmp_path / "constant.wav", np.full(9000, 0.25), 8000)
    write_audio(tmp_path / "impossible sample rate.wav", speech(9000), 16)
    for kind in ("empty", "not audio", "constant", "impossible sample rate", "missing"):
        assert kind_of(read(tmp_path / f"{kind}.wav").reason) == kind
    loud = write_audio(tmp_path / "loud.wav", speech(9000) * 2.0**31, subtype="FLOAT")
    assert not isinstance(read(loud), Reject)


@pytest.mark.parametrize("name", ["a.flac", "a.ogg"])
def test_a_crop_is_a_slice_of_the_whole(name, tmp_path):
    path = write_audio(tmp_path / name, speech(30000))
    for start in (0, 11000, 22000):
        np.testing.assert_array_equal(read(path, 8000, start), read(path)[start:][:8000])
    np.testing.assert_array_equal(read(path, offset=0.5, duration=0.25), read(path)[8000:12000])
    assert "ends at 1.88 s" in read(path, offset=2.0).reason


def test_only_the_crop_is_read_where_the_format_seeks(tmp_path):
    path = write_audio(tmp_path / "a.flac", speech(200_000))
    expected, raw = read(path)[-8000:], bytearray(path.read_bytes())
    raw[20_000:21_000] = bytes(1000)
    path.write_bytes(raw)
    assert kind_of(read(path).reason) == "truncated or corrupt"
    np.testing.assert_array_equal(read(path, 8000, 192_000), expected)


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 44101, 48000])
def test_rates_are_converted_and_channels_mixed(rate, tmp_path):
    def tone(hertz, rate):
        return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)

    path = write_audio(tmp_path / "a.wav", np.stack([tone(440, rate), tone(700, rate)], 1), rate)
    inner = slice(200, 15800)
    assert_near(read(path)[inner], (tone(440, 16000) + tone(700, 16000))[inner] / 2, 0.02)
    assert_near(read(path, channel=1)[inner], tone(700, 16000)[inner], 0.02)
    assert len(read(path)) == scan(str(path)).samples[0]
    assert len(read(path, 4000, 3600)) == 4000
    assert kind_of(read(path, channel=2).reason) == "no such channel"


def test_a_rate_from_the_list_limits_the_band(tmp_path):
    path = write_audio(
        tmp_path / "a.wav", 0.5 * np.sin(2 * np.pi * 6000 * np.arange(16000) / 16000)
    )
    assert read(path, via_rate=8000)[200:-200].std() < 0.01 < read(path).std()


@pytest.mark.parametrize("rate", [8000, 44100, 48000])
def test_resampling_in_blocks_equals_resampling_at_once(rate, monkeypatch):
    audio = speech(20_001)
    monkeypatch.setattr(resample, "_BLOCK", 3000)
    expected = torchaudio.transforms.Resample(rate, 16000, lowpass_filter_width=16, rolloff=0.95)
    assert_near(resample.resample(audio, rate), expected(torch.from_numpy(audio)), 1e-5)
