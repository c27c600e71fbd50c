import csv
import itertools
import json
import tarfile
import tracemalloc
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import srt
import webvtt
from praatio import textgrid

from tests.data import packing
from tests.data.test_segments import write_late_video
from tests.helpers import FINETUNE, shared, write_audio
from w2v.checkpoints.convert.importing import ctc_vocabulary
from w2v.data.audio.read import read_audio
from w2v.data.scan import scan
from w2v.data.stores.base import Row, Rows
from w2v.data.utterance import Utterance
from w2v.decoding.alignment import align
from w2v.decoding.spelling import CtcSpeller
from w2v.inference.align import markup_problem
from w2v.inference.alignments import Alignments
from w2v.inference.scoring import Scored
from w2v.inference.segments import segment_table, segments_of
from w2v.inference.tiers import tiers_of
from w2v.inference.timed_text import FORMATS, Transcript, Word, in_voices, text_of
from w2v.inference.transcription import DecodingConfig, Transcriber
from w2v.inference.word_times import Mark, letters_in, parted, time_words, written_words
from w2v.tasks.asr.ctc import CtcTask

NAMES = ["<pad>", "|", "'", *"abcdefghijklmnopqrstuvwxyz"]
SPELLER = CtcSpeller(ctc_vocabulary(NAMES, 0, "|", "test"), {})


def logits_of(words, rng, wrong=0.0):
    """Two frames a letter. Also each word's first frame."""
    path, starts = [0] * 5, []
    for word in words:
        starts.append(len(path))
        for letter in word:
            path += [rng.integers(3, 29) if rng.random() < wrong else NAMES.index(letter), 0]
        path += [1, 0, 0]
    return (8 * np.eye(29)[path] + rng.normal(size=(len(path), 29))).astype("f"), starts


def random_words(rng, count):
    return ["".join(rng.choice(NAMES[3:], rng.integers(2, 8))) for _ in range(count)]


def aligned(logits, words):
    return align(logits, list(map(SPELLER, words)), [False] * len(words), SPELLER)


@pytest.mark.parametrize("wrong", [0, 0.3])
@pytest.mark.parametrize("seed", range(2))
def test_what_only_one_side_has_is_flagged_and_shifts_nothing(seed, wrong):
    """At both ends too, and in stretches far wider than the search's band."""
    rng = np.random.default_rng(seed)
    said = random_words(rng, 1500)
    logits, starts = logits_of(said, rng, wrong)
    kept = [*range(30, 200), *range(210, 400), *range(1000, 1480)]
    rows = [None] * 20 + kept[:100] + [None] * 900 + kept[100:] + [None] * 8
    alignment = aligned(logits, [random_words(rng, 1)[0] if r is None else said[r] for r in rows])
    pairs = list(zip(rows, alignment.words, strict=True))
    right = [word is not None and abs(word.frames[0] - starts[r]) <= 2 for r, word in pairs if r]
    assert np.mean(right) > 0.97
    assert np.mean([word is None for row, word in pairs if row is None]) > 0.98
    unwritten = sum(end - start for start, end in filter(None, alignment.extra))
    expected = starts[30] + starts[210] - starts[200] + starts[1000] - starts[400]
    assert unwritten == pytest.approx(expected + len(logits) - starts[1480], rel=0.03)


@pytest.mark.parametrize("belongs", [True, False])
def test_memory_grows_with_the_length_alone(belongs):
    peaks = []
    for count in (300, 900):
        rng = np.random.default_rng(0)
        words = random_words(rng, count)
        logits, _ = logits_of(words if belongs else random_words(rng, count), rng)
        tracemalloc.start()
        alignment = aligned(logits, words)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert np.mean([word is not None for word in alignment.words]) == pytest.approx(
            float(belongs), abs=0.1
        )
    assert peaks[1] < 3.5 * peaks[0]


@pytest.mark.parametrize("frames", [1, 2, 5, 101])
def test_audio_too_short_for_its_text_is_no_error(frames):
    rng = np.random.default_rng(0)
    words = random_words(rng, 700)
    assert not any(aligned(logits_of(words, rng)[0][:frames], words).words[10:])


def test_words_come_back_as_written():
    text = '— "Café," she said — in 1984, 85… Straße\'s well-known\nB2B ☺ 北京。'
    said = "cafe she said in nineteen eighty four eighty five "
    said += "strasse's well known btwob smile bei jing"
    logits, starts = logits_of(said.split(), np.random.default_rng(0))
    words = time_words(logits, written_words(text, SPELLER), SPELLER, lambda frame: frame / 50)
    assert text_of(words) == " ".join(text.split())
    by_text = {word.text: word for word in words}
    assert [w.text for w in words if w.flag] == ["1984,", "85…", "B2B", "☺", "北", "京。"]
    for written, number in {'— "Café,"': 0, "1984,": 4, "Straße's": 9, "well-known": 10}.items():
        assert by_text[written].start == pytest.approx(starts[number] / 50, abs=0.07)
    assert by_text["she"].confidence > 0.9


@pytest.mark.parametrize(
    ("text", "before", "after"),
    [
        ("It was over. A purse of $25 was made", "it was over", "a purse of two five was made"),
        ("It was over. $25 was made", "it was over", "two five was made"),
        ("It was the 27th. Then we left", "it was the two seventh", "then we left"),
    ],
)
def test_a_number_does_not_swallow_a_sentence_that_the_text_lacks(text, before, after):
    rng = np.random.default_rng(0)
    parts = [
        logits_of(said, rng)[0] for said in (before.split(), random_words(rng, 30), after.split())
    ]
    logits = np.concatenate(parts)
    words = time_words(logits, written_words(text, SPELLER), SPELLER, lambda frame: frame / 50)
    (unwritten,) = (word for word in words if word.flag == "not written")
    edges = np.cumsum(list(map(len, parts)))[:2] / 50
    assert [unwritten.start, unwritten.end] == pytest.approx(edges, abs=0.2)
    assert "not heard" not in [word.flag for word in words]


def timed(text, said):
    logits, _ = logits_of(said.split(), np.random.default_rng(0))
    words = time_words(logits, written_words(text, SPELLER), SPELLER, lambda frame: frame / 50)
    assert text_of([word for word in words if word.text]) == " ".join(text.split())
    return words


@pytest.mark.parametrize(
    ("written", "said"), [("Mr.", "mister"), ("Dr", "doctor"), ("km", "kilometres")]
)
@pytest.mark.parametrize("unwritten", ["", "and several other things"])
def test_an_abbreviation_gets_all_of_its_spoken_word(written, said, unwritten):
    text = "they walked with {} Hale along the road"
    spoken = text.format(f"{said} {unwritten}").lower()
    short, spelt_out = (timed(text.format(word), spoken) for word in (written, said))
    assert [word[1:3] for word in short] == [word[1:3] for word in spelt_out]
    assert [word.flag for word in short] == [word.flag for word in spelt_out]


def test_a_cue_does_not_end_at_an_abbreviation():
    text = "I do not think that you have done at all right, Mr. Hale, in bringing such a man here"
    words = timed(text, text.replace("Mr.", "mister").replace(",", "").lower())
    assert "Mr.\n\n" not in FORMATS["srt"].of_recording(words, 10.0)


NUMBERS = ["12 ", "0:04\n", "(1:02:03) ", "[3]", "¹²", "0:04\n[Music]\n0:09\n"]
NOTES = ["[Music] ", "[a dog barks] ", "(laughs) ", "♪ ", ">> ", "<unk> ", "[...] "]


@pytest.mark.parametrize("mark", NUMBERS + NOTES)
@pytest.mark.parametrize("place", [0, 2, 3, 7], ids=["first", "inside", "between", "last"])
def test_text_that_nobody_says_gets_no_time_cue_or_segment(mark, place):
    clean = ["It ", "was ", "over.\n", "Then ", "we ", "all ", "left.\n"]
    text = "".join([*clean[:place], "\n" * ("\n" in mark), mark, *clean[place:]])
    words = timed(text, "it was over then we all left")
    assert [word.text for word in words if word.flag != "not heard"] == "".join(clean).split()
    cues = srt.parse(FORMATS["srt"].of_recording(words, 9))
    assert " ".join(cue.content for cue in cues).split() == "".join(clean).split()
    segments = [text_of(run) for _, _, run in segments_of(words, 9, 15)]
    assert " ".join(segments).split() == "".join(clean).split()


@pytest.mark.parametrize(
    ("text", "said", "unheard"),
    [
        ("1 Go on.\n2 We left", "one go on two we left", []),
        ("10:30 is when (we say) he [is] in", "ten thirty is when we say he is in", []),
        ("Глава Go on to Москва", "go on to moscow", ["Глава"]),
        ("JO: Go on.\nSPEAKER 2: We left", "go on we left", ["JO:", "SPEAKER", "2:"]),
        ("1In May.[2] We <i>left</i>", "in may we left", ["1", "[2]", "<i>", "</i>"]),
        ("7 Go in 1984.\n8 40 men left", "go in nineteen eighty four forty men left", ["7", "8"]),
        ("Go on then\n0:04\nwe all left", "go on then la la la we all left", ["0:04"]),
        ("1 Go on then.\n2 We left", "read by a volunteer " * 4 + "go on then we left", ["1", "2"]),
    ],
)
def test_the_audio_decides_which_numbers_and_notes_are_said(text, said, unheard):
    assert [word.text for word in timed(text, said) if word.flag == "not heard"] == unheard


def test_many_unspoken_marks_cost_no_spoken_word():
    rng = np.random.default_rng(0)
    said = random_words(rng, 150)
    marks = itertools.cycle(["", " 77", "", " [Music]"])
    words = timed(" ".join(word + next(marks) for word in said), " ".join(said))
    assert [word.text for word in words if word.flag != "not heard"] == said


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("WEBVTT\nKind: captions\nGreen table", "subtitles"),
        ("A title\n" * 9 + "1\n00:00:05,000 --> 00:00:06,000\nGreen", "subtitles"),
        ("0:00:00.599,0:00:04.160\nGreen", "subtitles"),
        ("Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,Green", "subtitles"),
        ("{\\rtf1\\ansi\n\\f0\\fs24 \\cf0 Green}", "document"),
        ('<?xml version="1.0"?>\n<tt>Green</tt>', "document"),
        ('[{"text": "Green"}]', "data"),
        ("[Music]\n0:04\nDialogue: it went 1 -> 2 at 10:30, 11:45\n{sighs}", None),
    ],
)
def test_only_plain_text_is_aligned(text, kind):
    assert kind in markup_problem(text) if kind else not markup_problem(text)


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("今天。ok好", ["今", "天。", "ok", "好"]),
        ("วันนี้ไปตลาด", ["วันนี้", "ไปตลาด"]),
        ("がき", ["が", "き"]),
    ],
)
def test_unspaced_text_is_parted_at_pauses_and_characters(text, pieces):
    starts = [5 * n + at / 10 for n, piece in enumerate(pieces) for at in range(len(piece))]
    marks = [Mark(letters_in(c), at, at + 0.02) for c, at in zip(text, starts, strict=True)]
    words = list(parted(Word(text, 0, marks[-1].end), [mark for mark in marks if mark.letters]))
    assert [(word.text, word.start) for word in words] == list(zip(pieces, itertools.count(0, 5)))
    assert text_of(words) == text and all(0 < word.end - word.start < 1 for word in words)


@pytest.mark.parametrize("command", ["transcribe", "align"])
def test_a_pause_in_thai_ends_a_cue(command):
    first, second = "วันนี้เราทำงาน", "ไปตลาดกับแม่"
    names = ["<pad>", "|", *sorted(set(first + second))]
    vocabulary = ctc_vocabulary(names, 0, "|", "test")
    spelt = [[n for letter in text for n in (names.index(letter), 0)] for text in (first, second)]
    logits = 8 * np.eye(len(names), dtype="f")[spelt[0] + [0] * 100 + spelt[1]]
    if command == "align":
        speller = CtcSpeller(vocabulary, {})
        words = time_words(
            logits, written_words(first + second, speller), speller, lambda t: t / 50
        )
    else:
        model = SimpleNamespace(vocabulary=vocabulary, log_prior=None, task_settings={})
        model.validation = None
        model.readout = SimpleNamespace(geometry=SimpleNamespace(stride=320))
        scorer = SimpleNamespace(
            model=model,
            audio=lambda audio, _, finish: [("", finish(Scored(audio, 0, Utterance("", ""))))],
            seconds_at=lambda frame, scored: frame / 50,
        )
        with mock.patch("w2v.inference.transcription.task_of", return_value=CtcTask):
            words = Transcriber(scorer, DecodingConfig()).audio(logits, None)[0].words
    cues = list(srt.parse(FORMATS["srt"].of_recording(words, 9)))
    assert [cue.content for cue in cues] == [first, second]
    assert cues[1].start.total_seconds() == pytest.approx(len(spelt[0]) / 50 + 2, abs=0.07)


@pytest.mark.parametrize(
    ("speakers", "tiers"),
    [
        (("Jo", "Al", "Jo"), {"Jo - words": "a b e", "Al - words": "c d"}),
        ((None, None, None), {"words": "a b e", "2 - words": "c d"}),
    ],
)
def test_overlapping_rows_keep_all_their_words(speakers, tiers):
    rows = [[Word("a", 0, 1), Word("b", 1, 2)], [Word("c", 0.2, 0.6), Word("d", 1.1, 1.5)]]
    turns = list(zip(speakers, [*rows, [Word("e", 2, 3)]], strict=True))
    spoken = [(Row(0, Utterance("", "", speaker=who), 48000, None), said) for who, said in turns]
    written = [tier for tier in tiers_of(spoken, 15, False) if tier.name.endswith("words")]
    assert {tier.name: " ".join(one.text for one in tier.annotations) for tier in written} == tiers
    words = list(in_voices(turns))
    cues = srt.parse(FORMATS["srt"].of_recording(words, 3))
    assert [(cue.content, cue.end.total_seconds()) for cue in cues] == [("a b e", 3), ("c d", 1.9)]


@pytest.fixture
def talk(spoken, tmp_path):
    """Nine utterances with pauses, and their text. Returns each word's utterance's span."""
    utterances = list(scan(str(spoken)))[:9]
    clips = [np.pad(read_audio(utterance), (0, 8000)) for utterance in utterances]
    write_audio(tmp_path / "talk.wav", np.concatenate(clips))
    edges = np.cumsum([0, *map(len, clips)]) / 16_000
    lines = [f"{utterance.text.capitalize()}." for utterance in utterances]
    lines[0] = '"One!"'
    spans = [(edges[n], edges[n + 1]) for n, line in enumerate(lines) for _ in line.split()]
    (tmp_path / "talk.txt").write_text("\r\n".join(lines), "utf-16")
    return spans


@pytest.mark.parametrize("task", ["ctc", "lfmmi"])
def test_every_format_is_read_back_and_the_segments_train(task, w2v, recognisers, talk):
    command = "align", f"checkpoint={recognisers(task)}", "data=talk.wav", "text=talk.txt"
    for extension in ("jsonl", "ctm", "srt", "vtt", "TextGrid"):
        assert "15 of 15 words have times" in w2v(*command, f"out=a.{extension}")
    transcript = json.loads(Path("a.jsonl").read_text())
    written = Path("talk.txt").read_text("utf-16").split()
    assert [word["text"] for word in transcript["words"]] == written
    for word, (start, end) in zip(transcript["words"], talk, strict=True):
        assert start - 0.1 <= word["start"] < word["end"] <= end

    times = [(word["start"], word["end"]) for word in transcript["words"]]
    ctm = Alignments(["a.ctm"]).of(Utterance("talk", ""))
    grid = textgrid.openTextgrid("a.TextGrid", False).getTier("words").entries
    for spans in (ctm, grid):
        assert [span[2] for span in spans] == written
        np.testing.assert_allclose([span[:2] for span in spans], times, atol=2e-3)
    assert " ".join(cue.content for cue in srt.parse(Path("a.srt").read_text())).split() == written
    assert " ".join(cue.text for cue in webvtt.read("a.vtt")).split() == written

    w2v(*command, "out=cut/segments.tsv", "segment_seconds=3")
    with open("cut/segments.tsv", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert " ".join(row["text"] for row in rows).split() == written
    assert all(float(row["end"]) - float(row["start"]) <= 3 for row in rows)
    assert [u.text for u in scan("cut/segments.tsv")] == [row["text"] for row in rows]
    out = w2v("finetune", "data=cut/segments.tsv", *FINETUNE, "trainer.max_updates=2")
    assert f"{len(rows)} utterances" in out and "Finished" in out


def test_mistakes_are_refused_with_their_fix(w2v, recognisers, spoken, talk, trained):
    command = "align", f"checkpoint={recognisers('ctc')}"
    one = *command, "data=talk.wav"
    assert "text=FILE" in w2v.refuses(*one)
    assert "also an input" in w2v.refuses(*one, "text=talk.txt", "out=talk.txt")
    assert "out=FOLDER format=srt" in w2v.refuses(*command, f"data={spoken}", "out=all.srt")
    assert "data= has 27" in w2v.refuses(*command, f"data={spoken}", "text=talk.txt")
    assert "pre-trained only" in w2v.refuses(*one, "text=talk.txt", f"checkpoint={trained}")
    Path("other.txt").write_text("Привет, мир")
    assert "another script" in w2v.refuses(*one, "text=other.txt")
    Path("other.txt").write_text("Exit the north, to the next nine tin rests")
    assert "not heard: only" in w2v.refuses(*one, "text=other.txt", "out=other.srt")
    Path("old.sbv").write_text("0:00:00.599,0:00:04.160\nOne six")
    assert "old.sbv: it holds subtitles" in w2v.refuses(*one, "text=old.sbv")
    Path("long.tsv").write_text("path\ttext\ntalk.wav\tone six\n")
    too_long = "finetune", "data=long.tsv", *FINETUNE, "task.longest_seconds=3"
    assert "w2v align" in w2v.refuses(*too_long)


@pytest.mark.parametrize(
    ("command", "target", "named"),
    [
        (["align"], "w2v.inference.align.time_words", "talk.wav with its transcript"),
        (["transcribe"], "w2v.data.loader.Loader._gather", "talk.wav"),
        (["transcribe", "lm=talk.txt"], "w2v.tasks.asr.ctc.CtcTask.decoder", "talk.txt"),
    ],
)
def test_too_little_memory_is_a_refusal_that_names_the_input(
    command, target, named, w2v, recognisers, talk, monkeypatch
):
    Path("list.tsv").write_text("path\ttext\ntalk.wav\tone six\n")
    inputs = f"checkpoint={recognisers('ctc')}", "data=list.tsv", "workers=0"
    monkeypatch.setattr(target, lambda *_: np.empty(1 << 60, np.uint8))
    assert named in w2v.refuses(*command, *inputs).partition("too little memory for")[2]


def test_a_missing_shard_counts_for_all_that_it_held(w2v, recognisers, spoken):
    with tarfile.open("part-0.tar", "w") as shard:
        for path in spoken.parent.glob("*.wav"):
            shard.add(path, path.name)
    inputs = f"checkpoint={recognisers('ctc')}", "data='part-{0..1}.tar'", "workers=0"
    assert "1 of 28 utterances (and about 26 more" in w2v.refuses("transcribe", *inputs)


def test_transcribe_writes_subtitles_for_each_recording(w2v, recognisers, spoken, talk):
    command = "transcribe", f"checkpoint={recognisers('ctc')}"
    w2v(*command, f"data={spoken}", "out=subtitles", "format=vtt")
    assert len(list(Path("subtitles").glob("*.vtt"))) == 27
    assert [cue.text for cue in webvtt.read("subtitles/s03.vtt")] == ["ONE SIX"]
    rows = "".join(f"talk.wav\t{start}\t{end}\n" for start, end in dict.fromkeys(talk))
    Path("parts.tsv").write_text("path\tstart\tend\n" + rows)
    w2v(*command, "data=parts.tsv", "out=talk.srt")
    cues = list(srt.parse(Path("talk.srt").read_text()))
    assert talk[-1][0] < cues[-1].end.total_seconds() <= talk[-1][1]


def test_transcribe_and_align_give_the_same_times(w2v, recognisers, spoken):
    times = []
    for command in ("transcribe", "align"):
        inputs = f"checkpoint={recognisers('ctc')}", f"data={spoken}", "workers=0"
        lines = w2v(command, *inputs, "format=ctm").splitlines()
        times.append([list(map(float, line.split()[2:4])) for line in lines])
    np.testing.assert_allclose(*times, atol=0.021)


def test_times_are_on_the_clock_of_a_video_whose_sound_starts_late(w2v, recognisers, spoken):
    sound = scan(str(spoken))[3].path
    write_late_video("late.mkv", sound, delay=2)
    Path("text.txt").write_text("one six")
    model = f"checkpoint={recognisers('ctc')}", "workers=0"
    starts = []
    for data in (sound, "late.mkv"):
        lines = w2v("transcribe", *model, f"data={data}", "format=ctm").splitlines()
        starts.append([float(line.split()[2]) for line in lines])
    assert starts[1] == pytest.approx([start + 2 for start in starts[0]], abs=0.002)
    for out in ("a.TextGrid", "cut.tsv"):
        w2v("align", *model, "data=late.mkv", "text=text.txt", f"out={out}")
    w2v("align", *model, "data=cut.tsv", "out=b.TextGrid")
    Path("half.tsv").write_text("path\tstart\tend\nlate.mkv\t2\t2.5\n")
    w2v("transcribe", *model, "data=half.tsv", "out=c.TextGrid")
    whole, half = (textgrid.openTextgrid(f"{name}.TextGrid", False) for name in "ac")
    assert half.maxTimestamp == whole.maxTimestamp > 2.6
    for name in ("a.TextGrid", "b.TextGrid"):
        entries = textgrid.openTextgrid(name, False).getTier("words").entries
        assert [entry.start for entry in entries] == pytest.approx(starts[1], abs=0.1)


def test_segments_of_one_channel_read_back(w2v, recognisers, spoken):
    audio = read_audio(scan(str(spoken))[3])
    write_audio(Path("call.wav"), np.stack([audio[::-1], audio], 1))
    Path("list.tsv").write_text("path\tchannel\ttext\ncall.wav\tB\tone six\n")
    w2v("align", f"checkpoint={recognisers('ctc')}", "data=list.tsv", "out=cut.tsv", "workers=0")
    assert [(row.channel, row.problem) for row in scan("cut.tsv")] == [(1, None)]


def test_recognised_segments_are_a_corpus_with_ids_of_one_form(w2v, recognisers, talk):
    command = "transcribe", f"checkpoint={recognisers('ctc')}", "workers=0"
    Path("part.csv").write_text(f"path,start,end\ntalk.wav,0,{talk[7][1]}\n")
    assert [row.id for row in scan("part.csv")] == ["talk-00000000"]
    said = w2v(*command, "data=part.csv").split()[1:]
    w2v(*command, "data=part.csv", "format=segments", "out=cut.tsv", "segment_seconds=2")
    rows = list(scan("cut.tsv"))
    assert len(rows) > 2 and "".join(row.text for row in rows).replace(" ", "") == "".join(said)
    assert [row.id for row in rows] == [f"talk-{round(1000 * row.offset):08}" for row in rows]
    assert all(row.duration <= 2 for row in rows)


@pytest.mark.parametrize("kind", ["tar", "zip", "parquet"])
def test_segments_name_recordings_in_shards_and_are_chosen_by_confidence(kind, tmp_path):
    members = {f"a b&c#{name}.flac": data for name, data in packing.CLIPS.items()}
    if kind == "parquet":
        packing.parquet(tmp_path / "in")
    elif kind == "zip":
        packing.write_zip(tmp_path / "in" / "all.zip", members, zipfile.ZIP_DEFLATED)
    else:
        packing.write_tar(tmp_path / "in" / "all.tar", members)
    rows = Rows(scan(str(tmp_path / "in")))
    transcripts = [
        (row, Transcript(row.utterance.id, [Word("a", 0.3, 0.35, confidence=row.number / 10)]))
        for row in rows
    ]
    (tmp_path / "cut.tsv").write_text("".join(segment_table(rows.index, transcripts, 15, 0.45)))
    segments = list(scan(str(tmp_path / "cut.tsv")))
    for segment, name in zip(segments, list(packing.CLIPS)[5:], strict=True):
        np.testing.assert_array_equal(read_audio(segment), packing.decoded(name)[1600:8800])


def subtitles(words, kind, path):
    path.write_text(FORMATS[kind].of_recording(words, words[-1].end))
    return path


@pytest.mark.parametrize("seed", range(3))
def test_cues_are_short_and_break_at_pauses(seed, tmp_path):
    rng = np.random.default_rng(seed)
    texts = random_words(rng, 400)
    texts[50] = "字" * 200
    pauses = np.where(np.arange(400) % 7 == 0, 0.5, 0.02)
    starts = np.cumsum(pauses + 0.25)
    words = [Word(text, at, at + 0.25) for text, at in zip(texts, starts, strict=True)]
    cues = list(srt.parse(subtitles(words, "srt", tmp_path / "a.srt").read_text()))
    assert "".join("".join(cue.content for cue in cues).split()) == "".join(texts)
    for cue, following in zip(cues, cues[1:], strict=False):  # noqa: RUF007
        lines = cue.content.splitlines()
        assert len(lines) <= 2 and max(map(len, lines)) <= 42
        assert cue.start < cue.end <= following.start
        if "字" not in cue.content + following.content:
            assert np.abs(starts[::7] - following.start.total_seconds()).min() < 1e-3


@pytest.mark.parametrize(
    "grapheme",
    ["นี้", "น้ำ", "เก้", "ക്കു", "か\u3099", "\u1112\u1161\u11ab", "👩\u200d🔬"],
    ids=["thai tone", "thai am", "thai leading vowel", "malayalam", "kana", "hangul", "emoji"],
)
@pytest.mark.parametrize("is_aligned", [False, True])
def test_lines_of_unspaced_text_break_between_graphemes(grapheme, is_aligned, tmp_path):
    for lead in range(3):
        text = "x" * lead + grapheme * 70
        parts = [word.text for word in written_words(text, SPELLER)] if is_aligned else [text]
        edges = np.cumsum([0, *map(len, parts)]) / 20
        words = [Word(part, *edges[n : n + 2], is_joined=n > 0) for n, part in enumerate(parts)]
        cues = list(srt.parse(subtitles(words, "srt", tmp_path / "a.srt").read_text()))
        lines = [line for cue in cues for line in cue.content.splitlines()]
        assert "".join(lines) == text and max(map(len, lines)) <= 42
        assert not any(line.lstrip("x").replace(grapheme, "") for line in lines)
        assert all(cue.content.count("\n") <= 1 for cue in cues)


def test_users_text_stays_text(tmp_path):
    texts = ["<i>a</i>", "-->", "{\\an8}", "R&amp;D", '"q"']
    words = [Word(text, n / 4, n / 4 + 0.2) for n, text in enumerate(texts)]
    (cue,) = srt.parse(subtitles(words, "srt", tmp_path / "a.srt").read_text())
    assert cue.content.replace("\u2060", "").split() == texts
    assert not any(markup in cue.content for markup in ("<i>", "-->", "{\\", "&amp;"))
    (cue,) = webvtt.read(subtitles(words, "vtt", tmp_path / "a.vtt"))
    assert cue.raw_text.split()[:4] == ["&lt;i&gt;a&lt;/i&gt;", "--&gt;", "{\\an8}", "R&amp;amp;D"]


def test_real_speech_in_int8_starts_where_the_reference_does(w2v):
    speech = shared("data/librispeech")
    utterance = scan(str(speech / "train-clean-5"))[0]
    Path("text.txt").write_text(f"{utterance.text.capitalize()}. This was never said by anyone.")
    model = "checkpoint=hf:facebook/wav2vec2-base-960h", "precision=int8"
    w2v("align", *model, f"data={utterance.path}", "text=text.txt", "out=a.jsonl")
    words = json.loads(Path("a.jsonl").read_text())["words"]
    assert [word.get("flag") for word in words[-7:]] == [None, *["not heard"] * 6]
    reference = Alignments([str(speech / "alignments" / "train-clean-5.words.ctm")]).of(utterance)
    errors = [word["start"] - span[0] for word, span in zip(words[:-6], reference, strict=True)]
    assert np.mean(np.abs(errors) <= 0.05) >= 0.75
