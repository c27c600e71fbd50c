import math
import os
import shutil
import subprocess

import av
import numpy as np
import pytest
import soundfile as sf
import torch
import torchaudio

from tests.helpers import assert_near, need, run, shared, speech, write_audio
from w2v.data.audio import ffmpeg, resample
from w2v.data.audio.read import read_audio, read_header, read_or_reject
from w2v.data.audio.stream import Stream
from w2v.data.audio.vad import constant_crop_share, silent_share
from w2v.data.scan import scan
from w2v.data.utterance import Reject, Utterance, kind_of


def read(path, *crop, **fields):
    return read_or_reject(Utterance("u", str(path), **fields), *crop)


def noise(size):
    return np.random.default_rng(0).bytes(size)


def id3_tag(blocks=1):
    """A tag with a cover picture, among whose bytes some look like the start of an MP3 frame."""
    return b"ID3\3\0\0" + bytes([0, blocks, 0, 0]) + noise(blocks << 14)


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("talk") / "talk.wav", speech(100_037))


@pytest.fixture
def encode(talk, tmp_path):
    """Encodes six seconds of speech. A pipe leaves the encoder unable to write the length."""
    need(shutil.which("ffmpeg"), "needs ffmpeg on PATH")

    def encode(name, options="", source=talk):
        path = tmp_path / name
        command = ["ffmpeg", "-nostdin", "-v", "error", "-i", source, *options.split()]
        if "-f " in options:
            path.write_bytes(subprocess.check_output([*command, "-"]))
        else:
            subprocess.run([*command, f"file:{path}"], check=True)
        return path

    return encode


def decoded_frames(path):
    with av.open(str(path)) as file:
        return sum(frame.samples for frame in file.decode(audio=0))


def assert_crops_are_slices(path, tolerance=1e-4, **fields):
    whole = read(path, **fields)
    for start in (0, 1, 17001, len(whole) // 2 + 3, len(whole) - 9001, len(whole) - 8000):
        crop = read(path, 8000, start, **fields)
        np.testing.assert_allclose(crop, whole[start : start + 8000], rtol=0, atol=tolerance)
    return whole


def test_one_utterance_in_every_container():
    folder = shared("data/containers/speech")
    clean, index = read(folder / "pcm16.wav"), scan(str(folder))
    assert len(index) == 22
    for utterance, samples in zip(index, index.samples, strict=True):
        audio = read_audio(utterance)
        assert len(audio) == pytest.approx(39760, abs=1100), utterance.path
        assert len(audio) == samples
        assert np.corrcoef(audio[:39760], clean[: len(audio)])[0, 1] > 0.9, utterance.path


def test_other_projects_test_files():
    index = scan([str(shared(f"data/containers/{name}")) for name in ("scipy", "lhotse")])
    cut = [row for row in index if "early-eof" in row.id or "incomplete" in row.id]
    assert [kind_of(row.problem) for row in cut] == ["truncated or corrupt"] * 3
    assert all(len(read_audio(row)) for row in index if row not in cut)


ENCODINGS = {
    "variable.mp3": "-q:a 4",
    "constant.mp3": "-ar 44100 -ac 2",
    "lowest.mp3": "-b:a 8k",
    "piped.mp3": "-ar 44100 -q:a 4 -f mp3",
    "mp3.wav": "-c:a libmp3lame",
    "a.mp2": "",
    "a.opus": "",
    "a.webm": "",
    "a.ogg": "",
    "44k.ogg": "-ar 44100",
    "vorbis.mka": "-c:a libvorbis -ar 44100",
    "a.m4a": "-aac_pns 0 -movflags +faststart",
    "-a: %d.m4a": "-c:a alac -movflags +faststart",
    "a.aac": "-aac_pns 0",
    "paused.webm": "-af asetpts=PTS+gt(T\\,2)/TB",
    "paused.opus": "-af asetpts=PTS+gt(T\\,2)/TB",
    "a.wma": "",
    "a.wv": "",
    "piped.flac": "-f flac",
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_what_ffmpeg_decodes_is_read_whole_and_quietly_and_in_parts(name, encode, capfd):
    path = encode(name, ENCODINGS[name])
    capfd.readouterr()
    header = read_header(str(path))
    # PyAV 19 trims the padding of an MP4's last packet of AAC, and w2v keeps it.
    packet = 1024 if name == "a.m4a" else 1
    assert header.frames == math.ceil(decoded_frames(path) / packet) * packet
    whole = assert_crops_are_slices(path)
    assert len(whole) == header.samples(Utterance("", ""))
    assert len(header.dropouts) == name.startswith("paused")
    segment = read(path, offset=4.01, duration=1.5)
    np.testing.assert_allclose(segment, whole[64160:88160], rtol=0, atol=1e-4)
    assert capfd.readouterr() == ("", "")


def test_an_mp4_has_the_length_that_stored_runs_and_units_know_with_every_pyav():
    path = shared("data/containers/speech/aac.m4a")
    assert read_header(str(path)).frames == len(assert_crops_are_slices(path, 0.02)) == 39936


@pytest.mark.parametrize("name", ["a.m4a", "a.mka"])
def test_a_tag_that_is_not_utf8_does_no_harm(name, encode):
    path = encode(name, "-metadata title=cafe-noir")
    clean, raw = read(path), path.read_bytes()
    assert b"cafe-noir" in raw
    path.write_bytes(raw.replace(b"cafe-noir", b"caf\xe9-noir"))
    np.testing.assert_array_equal(read(path), clean)


def test_a_decoder_that_fails_in_an_unforeseen_way_costs_only_that_file(tmp_path, monkeypatch):
    def fail(*_):
        raise TypeError("a surprise")

    monkeypatch.setattr(Stream, "decode", fail)
    for name in ("a.mp3", "b.wav"):
        write_audio(tmp_path / name, speech(9000))
    reason = "crashes the reader: TypeError: a surprise"
    assert [row.problem or None for row in scan(str(tmp_path))] == [reason, None]
    assert read(tmp_path / "a.mp3").reason == reason


@pytest.mark.parametrize("name", ["variable.mp3", "a.opus", "a.ogg", "a.m4a"])
def test_the_scan_counts_packets_and_a_segment_is_reached_by_seeking(
    name, encode, tmp_path, monkeypatch
):
    source = write_audio(tmp_path / "long.wav", np.tile(speech(16000), 15))
    monkeypatch.setattr(ffmpeg, "_STORED_FROM_SECONDS", 10)
    path = encode(name, ENCODINGS[name], source)
    decoded, decode = [], Stream.decode
    monkeypatch.setattr(Stream, "decode", lambda *call: decoded.append(1) or decode(*call))
    assert read_header(str(path)).seconds == pytest.approx(15, abs=0.1)
    assert len(decoded) < 12
    ffmpeg._recent.clear()  # as in another process, which finds the seek points on disk
    monkeypatch.setattr(ffmpeg, "_measure", None)
    segment = read(path, offset=13, duration=1)
    assert len(decoded) < 170
    np.testing.assert_allclose(segment, read(path)[13 * 16000 : 14 * 16000], rtol=0, atol=1e-4)


def test_seek_points_are_only_a_cache(encode, tmp_path, monkeypatch):
    monkeypatch.setattr(ffmpeg, "_STORED_FROM_SECONDS", 0)
    monkeypatch.setenv("W2V_CACHE", str(tmp_path / "cache"))
    path = encode("a.mp3")
    expected = read(path, 8000, 60000)
    (stored,) = (tmp_path / "cache").glob("seek-points-*/*/*")
    os.truncate(stored, 100)
    for cache in (tmp_path / "cache", path):  # damaged, then impossible to write
        monkeypatch.setenv("W2V_CACHE", str(cache))
        ffmpeg._recent.clear()
        np.testing.assert_array_equal(read(path, 8000, 60000), expected)
    path.write_bytes(2 * path.read_bytes())
    assert len(read(path)) > 200_000


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("variable.mp3", "variable.mp3"),
        ("variable.mp3", "constant.mp3"),
        ("constant.mp3", "piped.mp3"),
        ("a.opus", "a.opus"),
        ("a.ogg", "a.ogg"),
        ("a.aac", "a.aac"),
    ],
)
def test_joined_files_are_read_whole(first, second, encode, tmp_path):
    parts = [encode(f"{i}{name}", ENCODINGS[name]) for i, name in enumerate((first, second))]
    path = tmp_path / first
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    whole = assert_crops_are_slices(path)
    assert len(whole) == scan(str(path)).samples[0] == pytest.approx(200_074, abs=4000)
    assert whole[-90_000:].std() == pytest.approx(read(parts[1])[-90_000:].std(), rel=0.05)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_joined_lossless_files_are_refused(name, tmp_path):
    parts = [write_audio(tmp_path / name, speech(n)).read_bytes() for n in (30000, 90000)]
    (tmp_path / name).write_bytes(b"".join(parts))
    assert "joined" in scan(str(tmp_path / name))[0].problem


@pytest.mark.parametrize("name", ["variable.mp3", "constant.mp3"])
@pytest.mark.parametrize("count", [50, 12_000_000])
def test_a_false_count_of_frames_in_an_mp3_has_no_say(name, count, encode):
    path = encode(name, ENCODINGS[name])
    raw = path.read_bytes()
    field = max(raw.find(b"Xing", 0, 200), raw.find(b"Info", 0, 200)) + 8
    path.write_bytes(raw[:field] + count.to_bytes(4, "big") + raw[field + 4 :])
    whole = assert_crops_are_slices(path)
    assert len(whole) == scan(str(path)).samples[0] == pytest.approx(100_037, abs=600)


@pytest.mark.parametrize(
    ("name", "field", "order"), [("a.wav", 40, "little"), ("a.flac", 22, "big")]
)
def test_audio_past_the_length_in_the_header_is_read(name, field, order, tmp_path):
    path = write_audio(tmp_path / name, speech(90000))
    clean, raw = read(path), path.read_bytes()
    path.write_bytes(raw[:field] + (20000).to_bytes(4, order) + raw[field + 4 :])
    assert scan(str(path)).samples[0] == 90000
    np.testing.assert_array_equal(assert_crops_are_slices(path, 0), clean)
    np.testing.assert_array_equal(read(path, offset=4, duration=1), clean[64000:80000])


@pytest.mark.parametrize("name", ["variable.mp3", "piped.mp3", "a.flac", "a.wav"])
def test_tags_and_padding_are_not_audio(name, encode):
    path = encode(name, ENCODINGS.get(name, ""))
    clean, raw = read(path), path.read_bytes()
    before = b"" if name == "a.wav" else id3_tag()
    for after in (b"", b"TAG" + bytes(125), b"APETAGEX" + noise(20000), bytes(20000)):
        path.write_bytes(before + raw + after)
        assert scan(str(path)).samples[0] == pytest.approx(len(clean), abs=600)
        np.testing.assert_array_equal(read(path)[:100_000], clean[:100_000])


def test_a_cover_between_joined_mp3s_is_not_audio(encode):
    path = encode("a.mp3", ENCODINGS["piped.mp3"])
    frames = read_header(str(path)).frames
    path.write_bytes(2 * (id3_tag(8) + path.read_bytes()))
    assert 2 * frames - 2 * 1152 <= read_header(str(path)).frames <= 2 * frames
    assert_crops_are_slices(path)


def test_a_recorded_mp3_stream_may_begin_and_end_inside_a_frame(encode):
    path = encode("a.mp3", "-b:a 8k -f mp3")  # frames of 36 bytes
    raw = path.read_bytes()
    for shift in range(36):
        (piece := path.with_name(f"{shift}.mp3")).write_bytes(raw[500 + shift : 2500 + shift])
        assert len(read(piece)) == pytest.approx(32000, abs=1200)


DAMAGE = {
    "cut": lambda raw: raw[: len(raw) * 2 // 3],
    "zeros": lambda raw: raw[: len(raw) // 2] + bytes(3000) + raw[len(raw) // 2 + 3000 :],
    "noise": lambda raw: raw[: len(raw) // 2] + noise(3000) + raw[len(raw) // 2 + 3000 :],
    "never filled": lambda raw: raw[: len(raw) // 2].ljust(len(raw), b"\0"),
}


@pytest.mark.parametrize(
    "name", ["variable.mp3", "constant.mp3", "a.opus", "a.ogg", "a.webm", "a.m4a", "a.wv"]
)
def test_damage_is_never_read_as_audio(name, encode):
    path = encode(name, ENCODINGS[name])
    raw = path.read_bytes()
    for how, damage in DAMAGE.items():
        path.write_bytes(damage(raw))
        result = read(path)
        assert isinstance(result, Reject), how
        assert kind_of(result.reason) == "truncated or corrupt", how


@pytest.mark.parametrize("name", ["piped.mp3", "piped.flac", "a.aac"])
def test_a_hole_in_a_stream_without_a_length_is_found_by_the_scan(name, encode):
    path = encode(name, ENCODINGS[name])
    path.write_bytes(DAMAGE["zeros"](path.read_bytes()))
    assert kind_of(scan(str(path))[0].problem) == "truncated or corrupt"


@pytest.mark.parametrize("name", ["a.m4a", "a.mp3", "a.m3u8", "a.ffconcat"])
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:6,\nother.mp3\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "hls"],
)
def test_a_playlist_is_not_followed(name, playlist, tmp_path):
    write_audio(tmp_path / "other.mp3", speech(8000))
    (tmp_path / name).write_text(playlist)
    assert kind_of(read(tmp_path / name).reason) == "not audio"


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "aac", "ogg", "raw"])
def test_a_name_does_not_make_audio(suffix, tmp_path, capfd):
    (tmp_path / f"a.{suffix}").write_bytes(noise(50000))
    assert kind_of(read(tmp_path / f"a.{suffix}").reason) == "not audio"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["video.mp4", "video.mkv"])
def test_a_sound_track_that_starts_late_has_its_delay_measured(name, talk, tmp_path):
    need(shutil.which("ffmpeg"), "needs ffmpeg on PATH")
    picture = ["-nostdin", "-v", "error", "-f", "lavfi", "-i", "color=size=16x16:rate=5:duration=8"]
    for delay, is_late in (("0", False), ("1.5", True)):
        path = tmp_path / f"{delay}-{name}"
        sound = ["-itsoffset", delay, "-i", talk, "-c:v", "mpeg4", "-c:a", "aac"]
        subprocess.run(["ffmpeg", *picture, *sound, path], check=True)
        assert scan(str(path)).samples[0] == pytest.approx(100_037, abs=2048)
        assert scan(str(path))[0].elapsed(0) == pytest.approx(1.5 * is_late, abs=0.07)


def test_a_format_without_a_header_is_known_by_its_name(tmp_path):
    sf.write(tmp_path / "a.au", speech(20000), 8000, "ULAW", format="RAW")
    assert len(assert_crops_are_slices(tmp_path / "a.au")) == 40000


def test_wav_and_flac_are_read_without_pyav(tmp_path):
    for name in ("a.flac", "b.wav", "c.mp3"):
        write_audio(tmp_path / name, speech(9000))
    with (tmp_path / "a.flac").open("ab") as file:
        file.write(b"APETAGEX" + noise(50000))
    (tmp_path / "d.wav").write_text("<html>Not found</html>")
    program = f"""
import sys
sys.modules["av"] = None
from w2v.data.audio.read import read_audio
from w2v.data.scan import scan
for row in scan({str(tmp_path)!r}):
    print(row.problem.split(":")[0] if row.problem else len(read_audio(row)))
"""
    printed = run(program=("-c", program)).stdout.splitlines()
    assert printed == ["9000", "9000", "needs PyAV", "not audio"]


def test_a_start_past_the_end_moves_back():
    path = shared("data/containers/lhotse/common_voice_en_651325.mp3")
    whole = read(path)
    assert len(whole) == read_header(str(path)).frames / 3 == 38016
    assert_near(read(path, 8000, 10 * len(whole)), whole[-8000:])


@pytest.mark.parametrize(
    "kind", ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "OGG", "MP3"]
)
def test_a_cut_file_is_rejected_by_the_scan(kind, tmp_path):
    path = tmp_path / "a.wav"  # the name does not matter
    sf.write(path, speech(80000), 16000, format=kind)
    assert len(read(path)) == 80000
    os.truncate(path, path.stat().st_size * 2 // 3)
    assert kind_of(scan(str(path))[0].problem) == "truncated or corrupt"


@pytest.mark.parametrize("size", [b"\xff\xff\xff\xff", b"\x00\xf0\xff\x7f", b"\0\0\0\0"])
def test_a_streamed_wav_with_a_placeholder_size_is_whole(size, tmp_path):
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


@pytest.mark.parametrize(
    ("rate", "via_rate"), [(8000, None), (11025, None), (44100, None), (44101, None), (44100, 8000)]
)
def test_a_resampled_crop_is_a_slice_of_the_whole(rate, via_rate, tmp_path):
    path = write_audio(tmp_path / "a.wav", speech(3 * rate + 5), rate)
    whole = assert_crops_are_slices(path, 1e-6, via_rate=via_rate)
    segment = assert_crops_are_slices(path, 1e-6, via_rate=via_rate, offset=1.001, duration=1.8)
    np.testing.assert_allclose(segment, whole[16016:][: len(segment)], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["a.wav", "a.mp3"])
def test_channels_that_cancel_are_named_with_the_fix(name, tmp_path):
    audio = speech(9000)
    path = write_audio(tmp_path / name, np.stack([audio, -audio], 1))
    assert kind_of(read(path).reason) == "silent mix-down"
    assert "channel column" in read(path).reason
    assert len(read(path, channel=1)) == 9000
    write_audio(path, np.zeros((9000, 2)))
    assert kind_of(read(path).reason) == "constant"


def test_silence_is_measured_against_the_speech_level():
    rng = np.random.default_rng(0)
    loud, quiet, faint = (scale * rng.standard_normal(3200) for scale in (0.1, 0.01, 0.0005))
    audio = np.concatenate([loud, quiet, faint, np.zeros(3200)]).astype(np.float32)
    for variant in (audio, audio * 1e-3, audio * 2**15, audio + 0.3):
        assert silent_share(variant) == 0.5
    assert silent_share(np.concatenate([loud, faint, np.zeros(98 * 3200)])) == 0.99
    assert silent_share(np.full(100, 0.1, np.float32)) == 1
    assert silent_share(faint) == silent_share(audio[:0]) == 0


@pytest.mark.parametrize("crop", [2, 30, 60, 61, 500])
def test_the_share_of_constant_crops_is_what_reading_rejects(crop, tmp_path):
    audio = speech(200)
    audio[:35], audio[80:140], audio[170:] = 0, 0.25, 0
    path = write_audio(tmp_path / "a.wav", audio)
    starts = range(max(1, 201 - crop))
    rejected = [isinstance(read(path, crop, start), Reject) for start in starts]
    assert constant_crop_share(read(path), crop) == np.mean(rejected)
    assert constant_crop_share(np.zeros(200), crop) == 1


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
