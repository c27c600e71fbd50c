"""Segments whose times do not fit their audio."""

import numpy as np
import pytest

from tests.helpers import speech, write_audio
from w2v.data.audio.read import read_audio
from w2v.data.index import UNUSABLE
from w2v.data.scan import scan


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


@pytest.mark.parametrize("times", [[(0, 1500)], [(0, 900), (900, 2000), (2000, 3000)]])
def test_many_misfits_point_to_the_unit_of_time(times, scan_times):
    index, printed = scan_times(*times)
    assert (index.samples == UNUSABLE).all()
    assert printed.count("WARNING") == 1
    assert "time_unit=ms" in printed
    assert "0 new headers" in scan_times(*times)[1]
