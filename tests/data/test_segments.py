"""Segments whose times do not fit their audio."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import need, speech, write_audio
from w2v.data.audio.read import read_audio
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.scan import scan
from w2v.data.sources.config import SourceConfig
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.inference.timed_text import Word
from w2v.training.run_folder import _reconcile


def write_late_video(path, sound, delay):
    need(shutil.which("ffmpeg"), "needs ffmpeg on PATH")
    picture = ["-nostdin", "-v", "error", "-f", "lavfi", "-i", "color=size=16x16:rate=5:duration=5"]
    late = ["-itsoffset", str(delay), "-i", sound, "-c:v", "mpeg4", "-c:a", "pcm_s16le"]
    subprocess.run(["ffmpeg", *picture, *late, path], check=True)


@pytest.fixture
def scan_times(tmp_path, capfd):
    """The index of these segments of a 3 s recording, and what the scan printed."""
    write_audio(tmp_path / "a.wav", speech(48000))

    def scan_times(*times):
        rows = [f"u{i}\ta.wav\t{start}\t{end}\n" for i, (start, end) in enumerate(times)]
        (tmp_path / "list.tsv").write_text("id\tpath\tstart\tend\n" + "".join(rows))
        return scan(str(tmp_path / "list.tsv")), capfd.readouterr().out

    return scan_times


def test_a_small_overshoot_is_clipped_and_counted(scan_times):
    index, printed = scan_times((0.1, 3), (1, 3.01), (2, 3.49))
    assert index.samples.tolist() == [46400, 32000, 16000]
    assert [len(read_audio(row)) for row in index] == index.samples.tolist()
    assert printed.count("clipped") == 1
    assert "clipped 2 segments" in printed
    assert "WARNING" not in printed


def test_a_larger_overshoot_is_rejected_by_row_but_can_still_be_read(scan_times):
    index, printed = scan_times((0, 1), (1, 2), (2, 3.5), (3.1, 3.2), (0, 2))
    assert index.samples.tolist() == [16000, 16000, UNUSABLE, UNUSABLE, 32000]
    prefix, suffix = "segment out of range: it", "s, and the file ends at 3.00 s"
    assert index[2].problem == f"{prefix} ends at 3.50 {suffix}"
    assert index[3].problem == f"{prefix} starts at 3.10 {suffix}"
    assert "WARNING" not in printed
    assert "clipped" not in printed
    # A stored run may have planned with this row.
    np.testing.assert_array_equal(read_audio(index[2]), read_audio(index[0]._replace(offset=2)))


def test_a_list_that_mostly_does_not_fit_is_refused_for_its_unit_of_time(scan_times, tmp_path):
    with pytest.raises(W2VError, match=r"3 of its 4 rows do not fit.*time_unit=ms"):
        scan_times((0, 2), (2, 900), (900, 2000), (2000, 3000))
    path = str(tmp_path / "list.tsv")
    assert scan(path, SourceConfig(time_unit="ms")).samples.tolist() == [32, 14368, 17600, 16000]
    assert scan(path, SourceConfig(time_unit="s")).samples.tolist() == [32000, *[UNUSABLE] * 3]


def test_a_lists_times_are_on_the_clock_of_a_video_whose_sound_starts_late(tmp_path):
    sound = read_audio(Utterance("", str(write_audio(tmp_path / "a.wav", speech(48000)))))
    write_late_video(tmp_path / "a.mkv", tmp_path / "a.wav", delay=2)
    rows = "a.mkv\t3\t5\na.mkv\t1.5\t2.5\na.mkv\t0.5\t1\na.mkv\t4\t6\n"
    (tmp_path / "list.tsv").write_text("path\tstart\tend\n" + rows)
    scanned = scan(str(tmp_path / "list.tsv"))
    scanned.save(tmp_path / "stored.index")
    index = CorpusIndex.load(tmp_path / "stored.index")
    np.testing.assert_array_equal(read_audio(index[0]), sound[16000:])
    np.testing.assert_array_equal(read_audio(index[1]), sound[:8000])
    assert index.samples.tolist() == [32000, 8000, UNUSABLE, UNUSABLE]
    assert index[2].problem.endswith("the sound starts later, at 2.00 s")
    assert index[3].problem.endswith("the file ends at 5.00 s")

    # A row that was stored without a delay keeps its sound, and is told from today's row.
    stored = index[0]._replace(offset=1.0, gaps=())
    np.testing.assert_array_equal(read_audio(stored), sound[16000:])
    assert stored._replace(offset=3).source != index[0].source == stored.source
    assert replace(index, has_delayed_segments=False).digest() != index.digest() == scanned.digest()


@pytest.mark.parametrize("name", ["a.mka -c:a pcm_s16le", "a.webm", "a.opus", "a.m4a", "a.ts"])
def test_times_after_a_recorders_pause_are_on_its_clock(name, tmp_path):
    need(shutil.which("ffmpeg"), "needs ffmpeg on PATH")
    name, *codec = name.split()
    sound = write_audio(tmp_path / "a.wav", speech(64000))
    pause = ["-af", "asetpts=PTS+3*gt(T\\,2)/TB"]  # of 3 s, after about 2 s
    command = ["ffmpeg", "-nostdin", "-v", "error", "-i", sound, *pause, *codec, tmp_path / name]
    subprocess.run(command, check=True)
    rows = f"{name}\t0\t7\n{name}\t6\t6.5\n{name}\t3\t4\n"
    (tmp_path / "list.tsv").write_text("path\tstart\tend\n" + rows)
    for _ in ("measured", "from the cache"):
        whole, later, in_pause = scan(str(tmp_path / "list.tsv"))
        assert [whole.elapsed(1), whole.elapsed(3)] == pytest.approx([1, 6], abs=0.03)
        assert (later.sound_offset, later.elapsed(0.2)) == pytest.approx((3, 0.2), abs=0.03)
        ((before, after),) = whole.gap_times()
        across = Word("me", before - 0.04, after + 0.1).outside(whole.gap_times())
        assert (after - before, across.start) == pytest.approx((3, after), abs=0.03)
        assert len(read_audio(later)) == 8000
        assert "the sound starts later, at 5." in in_pause.problem


def test_a_run_whose_first_segments_had_no_start_in_their_ids_resumes(tmp_path):
    write_audio(tmp_path / "a.wav", speech(32000))
    (tmp_path / "old.csv").write_text("id,path,start,end\na,a.wav,0,1\na-00001000,a.wav,1,2\n")
    (tmp_path / "new.csv").write_text("path,start,end\na.wav,0,1\na.wav,1,2\n")
    before, now = (scan(str(tmp_path / name)) for name in ("old.csv", "new.csv"))
    assert [row.id for row in now] == ["a-00000000", "a-00001000"]
    assert _reconcile("data", before, now, trusted=False).digest() == before.digest()
