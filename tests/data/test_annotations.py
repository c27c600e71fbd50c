"""ELAN and Praat files, as a corpus and as outputs. pympi-ling and praatio are the references."""

import shutil
from pathlib import Path

import numpy as np
import pympi
import pytest
from praatio import textgrid

from tests.helpers import shared, speech, write_audio
from w2v.data.audio.read import read_audio
from w2v.data.scan import scan
from w2v.data.sources import open_source
from w2v.data.sources.config import SourceConfig
from w2v.data.sources.elan import write_eaf
from w2v.data.sources.praat import write_text_grid
from w2v.data.sources.records import utterance_of
from w2v.data.stores.base import Row
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.inference.tiers import tiers_of
from w2v.inference.timed_text import NOT_HEARD, Word

pytestmark = pytest.mark.filterwarnings("ignore:Parsing unknown version")


def rows_of(data, **settings):
    return list(map(utterance_of, open_source(str(data), SourceConfig(**settings)).rows()))


def spans(rows):
    return [(row.offset, round(row.offset + row.duration, 3), row.text) for row in rows]


def write_interview(path, media="file:///D:/field/talk.wav", origin=0):
    """Each speaker has sentences' ids with their text beneath. Jo's second has no text yet."""
    eaf = pympi.Eaf()
    eaf.add_linked_file(media, mimetype="audio/x-wav", time_origin=origin)
    eaf.add_linguistic_type("text", "Symbolic_Association", timealignable=False)
    for who, start, end, text in [
        ("Jo", 0, 900, "one"),
        ("Al", 0, 500, ""),
        ("Jo", 1000, 2400, None),
    ]:
        if f"ref@{who}" not in eaf.tiers:
            eaf.add_tier(f"ref@{who}")
            eaf.add_tier(f"tx@{who}", "text", parent=f"ref@{who}")
        eaf.add_annotation(f"ref@{who}", start, end, f"{who}.{start}")
        if text is not None:
            eaf.add_ref_annotation(f"tx@{who}", f"ref@{who}", start + 1, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    eaf.to_file(str(path))
    return path


def write_grid(path, intervals, form="short_textgrid"):
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.IntervalTier("speech", intervals, 0, intervals[-1][1]))
    grid.addTier(textgrid.PointTier("notes", [(0.1, 'a "b" ! 3')], 0, intervals[-1][1]))
    grid.save(str(path), form, includeBlankSpaces=True)
    return path


def test_a_dependent_tier_for_each_speaker_on_the_recordings_clock(tmp_path):
    path = write_interview(tmp_path / "a.eaf", origin=250)
    write_audio(tmp_path / "talk.wav", speech(48000))
    rows = list(scan(str(path), SourceConfig(tier="tx@*")))
    assert spans(rows) == [(0.25, 1.15, "one"), (1.25, 2.65, None), (0.25, 0.75, None)]
    assert [row.speaker for row in rows] == ["Jo", "Jo", "Al"]
    assert [row.id for row in rows] == ["a-00000250", "a-00001250", "a-00000250~2"]
    assert not any(row.problem for row in rows)
    assert len(rows_of(path, tier="[tx@Al, ref@Al]")) == 2
    for tier, problem in ((None, "Several tiers"), ("text", "matches no tier")):
        with pytest.raises(W2VError, match=rf"{problem}.*'tx@Jo' \(2, such as 'one'\)"):
            rows_of(path, tier=tier)


@pytest.mark.parametrize(
    ("url", "place"),
    [
        ("file:///D:/field/my%20talk.wav", "notes/my talk.wav"),
        ("file:../sound/50%25.wav", "sound/50%25.wav"),
        ("https://example.invalid/talk.wav", "notes/talk.wav"),
        ("file:///D:/field/talk.mp4", "sound/talk.flac"),
        ("file:///D:/field/talk.wav", "notes/a.WAV"),
    ],
)
def test_media_that_has_moved_is_found_and_other_audio_stays_whole(url, place, tmp_path):
    write_interview(tmp_path / "notes" / "a.eaf", url)
    for name in (place, "other.wav"):
        write_audio(tmp_path / name, speech(100))
    paths = [row.path for row in rows_of(tmp_path, tier="tx@Jo")]
    assert paths == [str(tmp_path / name) for name in (place, place, "other.wav")]
    assert not any(row.is_segment for row in rows_of(tmp_path, tier="none"))


def test_a_folders_other_transcripts_give_way_only_to_a_named_tier(tmp_path):
    write_audio(tmp_path / "a.wav", speech(100))
    write_grid(tmp_path / "a.TextGrid", [(0, 1, "tier")])
    assert [row.text for row in rows_of(tmp_path)] == ["tier"]
    (tmp_path / "a.txt").write_text("beside")
    assert [row.text for row in scan(str(tmp_path))] == ["beside"]
    assert [row.text for row in rows_of(tmp_path, tier="speech")] == ["tier"]


@pytest.mark.parametrize("form", ["short_textgrid", "long_textgrid"])
def test_an_empty_interval_is_a_pause_unless_it_is_marked_off(form, tmp_path):
    intervals = [(0.5, 1, 'a "b"\n! 2'), (2, 3, "ə"), (3.05, 4, ""), (4, 5, "")]
    path = write_grid(tmp_path / "a.TextGrid", intervals, form)
    path.write_text(text := path.read_text(), "utf-16", newline="\r\n")
    assert spans(rows_of(path)) == [
        (0.5, 1, 'a "b" ! 2'),
        (2, 3, "ə"),
        (3.05, 4, None),
        (4, 5, None),
    ]
    for damaged in (text[:-40], text.replace("3.05", "3,05"), text + '5\n6\n"more"'):
        path.write_text(damaged)
        with pytest.raises(W2VError, match=r"a\.TextGrid( ends before|, line \d+)"):
            rows_of(path)


def test_words_without_times_are_joined_in_their_order(tmp_path):
    def tier(name, tag, links):
        member = (
            '<ANNOTATION><{} ANNOTATION_ID="{}" {}><ANNOTATION_VALUE>{}</ANNOTATION_VALUE></{}>'
        )
        members = (
            member.format(tag, word, link, word, tag) + "</ANNOTATION>" for word, link in links
        )
        return f'<TIER TIER_ID="{name}" LINGUISTIC_TYPE_REF="t">{"".join(members)}</TIER>'

    slots = 'TIME_SLOT_REF1="{}" TIME_SLOT_REF2="{}"'.format
    words = [("b", slots("x", "t2")), ("a", slots("t1", "x")), ("lost", slots("y", "z"))]
    parts = [("b1", 'ANNOTATION_REF="b"'), ("a2", 'ANNOTATION_REF="a" PREVIOUS_ANNOTATION="a1"')]
    text = (
        '<ANNOTATION_DOCUMENT><HEADER/><TIME_SLOT/><TIME_ORDER><TIME_SLOT TIME_SLOT_ID="x"/>'
        '<TIME_SLOT TIME_SLOT_ID="t1" TIME_VALUE="1000"/>'
        '<TIME_SLOT TIME_SLOT_ID="t2" TIME_VALUE="2000"/></TIME_ORDER>'
        + tier("words", "ALIGNABLE_ANNOTATION", words)
        + tier("morphs", "REF_ANNOTATION", [*parts, ("a1", 'ANNOTATION_REF="a"')])
        + '<LINGUISTIC_TYPE LINGUISTIC_TYPE_ID="t"/></ANNOTATION_DOCUMENT>'
    )
    (path := tmp_path / "a.eaf").write_text(text)
    joined, lost = rows_of(path, tier="words")
    assert spans([joined]) == [(1, 2, "a b")] and lost.problem.startswith("no times")
    assert spans(rows_of(path, tier="morphs")) == [(1, 2, "a1 a2 b1")]
    for damaged, problem in [
        (text[:-9], "is damaged"),
        (text.replace('REF="b"', 'REF="b1"'), "is damaged"),
        (text.replace("<HEADER", '<HEADER TIME_UNITS="PAL-frames"'), "counts in PAL-frames"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "a.txt">]>' + text, "declares XML entities"),
    ]:
        path.write_text(damaged)
        with pytest.raises(W2VError, match=problem):
            rows_of(path, tier="words")


def test_real_files_read_as_in_the_references():
    folder = shared("data/annotations")
    for path in folder.glob("*.eaf"):
        eaf = pympi.Eaf(str(path))
        name = next(iter(eaf.tiers))
        expected = sorted(eaf.get_annotation_data_for_tier(name))
        expected = [(a / 1000, b / 1000, " ".join(text.split())) for a, b, text in expected]
        assert spans(rows_of(path, tier=name)) == expected
    turkish = folder / "poio-turkish.eaf"
    assert spans(rows_of(turkish, tier="P-Word")) == spans(rows_of(turkish, tier="P-Spch"))
    for path in folder.glob("*.TextGrid"):
        tiers = textgrid.openTextgrid(path, False, reportingMode="silence").tiers
        entries = [e for tier in tiers if tier.tierType == "IntervalTier" for e in tier.entries]
        rows = rows_of(path, tier="*")
        assert [row.text for row in rows] == [" ".join(e.label.split()) for e in entries]
        assert [row.offset for row in rows] == pytest.approx([e.start for e in entries], abs=1e-6)


def test_written_tiers_nest_keep_their_text_and_read_back(tmp_path):
    def turn(speaker, start, seconds, *words):
        utterance = Utterance("", "", offset=start, duration=seconds, speaker=speaker)
        return Row(0, utterance, round(16000 * seconds), None), list(words)

    turns = [
        turn("Jo", 0, 2, Word('<i>"q"', 0.1, 0.9, 0.5), Word("R&amp;D", 1, 1.9, 1.0)),
        turn("Jo", 1.5, 2, Word("gone", 2.1, 2.1, 0, NOT_HEARD), Word("ə", 2.1, 3, 0.25)),
        turn("Al", 0, 20, Word("a", 1, 2, 0.1), Word("b", 9, 10, 0.1)),
    ]
    tiers = list(tiers_of(turns, 15, with_flags=True))
    (tmp_path / "a.eaf").write_text(write_eaf(tiers, str(tmp_path / "x" / "a.wav"), tmp_path))
    (tmp_path / "a.TextGrid").write_text(write_text_grid(tiers, 20))
    jo = [(0, 1.9, '<i>"q" R&amp;D'), (1.9, 3.5, "gone ə")]
    for name in ("a.eaf", "a.TextGrid"):
        rows = rows_of(tmp_path / name)
        assert spans(rows) == [*jo, (0.8, 2.2, "a"), (8.8, 10.2, "b")]
        assert [row.speaker for row in rows] == ["Jo", "Jo", "Al", "Al"]
    grid = textgrid.openTextgrid(tmp_path / "a.TextGrid", False)
    assert list(map(tuple, grid.getTier("Jo - utterances").entries)) == jo
    assert [tuple(point) for point in grid.getTier("Jo - not heard").entries] == [(2.1, "gone")]
    eaf = pympi.Eaf(str(tmp_path / "a.eaf"))
    assert eaf.media_descriptors[0]["RELATIVE_MEDIA_URL"] == "./x/a.wav"
    assert eaf.get_annotation_data_for_tier("Jo - confidence")[2] == (2100, 3000, "0.25")
    assert eaf.get_annotation_data_for_tier("Jo - utterance confidence")[0][:3] == (0, 1900, "0.75")


def test_transcribe_fills_only_the_empty_annotations_of_a_copy(w2v, recognisers, spoken):
    said = scan(str(spoken))[3]
    write_audio(
        Path("in/talk.wav"), np.concatenate([speech(16000), read_audio(said), np.zeros(9000)])
    )
    shutil.copy(said.path, "in/new.wav")
    before = write_interview(Path("in/a.eaf")).read_bytes()
    command = "transcribe", f"checkpoint={recognisers('ctc')}", "workers=0"
    log = w2v(*command, "data=in", "tier=tx@Jo", "out=drafts", "format=eaf")
    assert "Filled 1 empty annotation" in log and Path("in/a.eaf").read_bytes() == before
    rows = rows_of("drafts/a.eaf", tier="*@*")
    assert [row.text for row in rows] == ["Jo.0", "Jo.1000", "one", "ONE SIX", "Al.0", None]
    assert len(pympi.Eaf("drafts/a.eaf").get_annotation_data_for_tier("tx@Jo")) == 2
    (draft,) = scan("drafts/new.eaf")
    assert (draft.text, draft.problem) == ("ONE SIX", None)
    assert "also an input" in w2v.refuses(*command, "data=in", "tier=tx@*", "out=in", "format=eaf")

    grid = write_grid(Path("in/talk.TextGrid"), [(0, 0.9, "one"), (0.95, 2.4, "")])
    w2v(*command, f"data={grid}", "out=copy.TextGrid")
    assert Path("copy.TextGrid").read_text() == grid.read_text().replace(
        '2.4\n""', '2.4\n"ONE SIX"'
    )
