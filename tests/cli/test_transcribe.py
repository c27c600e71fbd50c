import json
import re
import shutil
import sys
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile as sf

import w2v as package
from tests.helpers import write_audio
from w2v.utils.log import counted

both_tasks = pytest.mark.parametrize("task", ["ctc", "lfmmi"])
ARPA = "\\data\\\n\n\\1-grams:\n-1 <s>\n-1 </s>\n-1 one\n-1 six\n-3 three\n-1 one9\n\n\\end\\\n"


def table(path):
    return [line.split("\t") for line in Path(path).read_text().splitlines()]


@both_tasks
def test_every_output_format(task, w2v, recognisers, spoken):
    transcribe = ["transcribe", f"checkpoint={recognisers(task)}", f"data={spoken}"]
    assert "s03\tONE SIX\n" in w2v(*transcribe)
    for out in ("out.txt", "out.jsonl", "out.ctm"):
        assert "\nWER 0.00 (" in w2v(*transcribe, f"out={out}")
    assert table("out.txt") == [[file[:3], text] for file, text in table(spoken)[1:]]
    row = json.loads(Path("out.jsonl").read_text().splitlines()[3])
    one, six = row["words"]
    assert (row["id"], row["text"], one["text"], six["text"]) == ("s03", "ONE SIX", "ONE", "SIX")
    assert (
        0
        <= one["start"]
        < one["end"]
        <= six["start"]
        < six["end"]
        <= sf.info(spoken.with_name("s03.wav")).duration
    )
    assert (
        f"s03 1 {six['start']:.3f} {six['end'] - six['start']:.3f} SIX {six['confidence']:.2f}\n"
        in Path("out.ctm").read_text()
    )


def test_rates_equal_jiwers_and_unreadable_audio_counts_as_deletions(w2v, recognisers, spoken):
    shutil.copytree(spoken.parent, "test")
    Path("test/s04.wav").write_text("gone")
    text = spoken.read_text().replace("ONE SIX", "One").replace("THREE ONE", "tree ome two")
    Path("test/list.tsv").write_text(text)
    out = w2v("transcribe", f"checkpoint={recognisers('ctc')}", "data=test/list.tsv", "out=out.txt")
    assert table("out.txt")[4] == ["s04", ""] and "s04.wav (not audio" in out
    texts = [
        [text.lower() for _, text in rows]
        for rows in (table("test/list.tsv")[1:], table("out.txt"))
    ]
    for name, process in (("WER", jiwer.process_words), ("CER", jiwer.process_characters)):
        measures = process(*texts)
        kinds = "substitution", "insertion", "deletion"
        edits = ", ".join(counted(getattr(measures, f"{kind}s"), kind) for kind in kinds)
        assert f"{name} {100 * getattr(measures, name.lower()):.2f} ({edits}" in out
        assert min(measures.substitutions, measures.insertions, measures.deletions) > 0


@pytest.mark.parametrize("task", ["ctc", "lfmmi"])
def test_a_sweep_finds_the_weights_that_work(task, w2v, recognisers, spoken):
    Path("lm.arpa").write_text(ARPA)
    transcribe = ["transcribe", f"checkpoint={recognisers(task)}", f"data={spoken}", "lm=lm.arpa"]
    out = w2v.shown(*transcribe, "lm_weight=[200,0.5]", "word_score=[0,1]")
    rates = [float(rate) for rate in re.findall(r"word_score=\d: ([\d.]+)%", out)]
    assert min(rates[:2]) > 20 and rates[2:] == [0, 0]
    assert "The best is lm_weight=0.5 word_score=0" in out and "\nWER 0.00" in out
    Path("lexicon.txt").write_text("UNO o n e\nsix s i x\nthree t h r e e\n")
    assert "s03\tUNO SIX\n" in w2v(*transcribe[:-1], "lexicon=lexicon.txt")
    if task == "ctc":  # a model of letters takes only the words from a lexicon of phones
        Path("lexicon.txt").write_text("ONE W AH N\nSIX S IH K S\n")
        assert "s03\tONE SIX\n" in w2v(*transcribe, "lexicon=lexicon.txt")


@both_tasks
def test_a_long_recording_and_a_waveform_from_python(task, recognisers, spoken, tmp_path):
    clips = [sf.read(spoken.with_name(file))[0] for file, _ in table(spoken)[1:]] * 4
    clips = [
        np.pad(0.5 * clip / np.abs(clip).max(), (0, -len(clip) % 960), "reflect") for clip in clips
    ]
    assert sum(map(len, clips)) > 60 * 16000
    (long,) = package.transcribe(
        recognisers(task), write_audio(tmp_path / "long.wav", np.concatenate(clips))
    )
    expected = " ".join([text for _, text in table(spoken)[1:]] * 4)
    assert jiwer.cer(expected, long.text) < 0.2
    assert long.words[-1].end == pytest.approx(sum(map(len, clips)) / 16000, abs=0.6)
    assert package.transcribe(recognisers(task), clips[3])[0].text == "ONE SIX"
    assert len(package.transcribe(recognisers(task), np.zeros(0))) == 1


def test_a_language_model_or_lexicon_that_cannot_serve_is_refused(w2v, recognisers, spoken):
    Path("phones.txt").write_text("два D V A\n")
    transcribe = ["transcribe", f"checkpoint={recognisers('ctc')}", f"data={spoken}"]
    assert "is not a file" in w2v.refuses(*transcribe, "lm=nothing.arpa")
    assert "No word of the lexicon can be spelt" in w2v.refuses(*transcribe, "lexicon=phones.txt")


def test_lm_says_how_to_get_the_beam_search_before_it_reads_any_audio(
    w2v, recognisers, monkeypatch
):
    monkeypatch.setitem(sys.modules, "numba", None)
    for module in ("viterbi", "beam_search"):
        monkeypatch.delitem(sys.modules, f"w2v.decoding.{module}", raising=False)
        monkeypatch.delattr(f"w2v.decoding.{module}", raising=False)
    Path("lm.arpa").write_text(ARPA)
    checkpoint = f"checkpoint={recognisers('ctc')}"
    said = w2v.refuses("transcribe", checkpoint, "data=absent", "lm=lm.arpa")
    assert 'pip install ".[beam]"' in said


@both_tasks
def test_a_run_calibrates_its_confidence_and_a_shared_checkpoint_does_not(
    task, recognisers, spoken, tmp_path
):
    audio = sf.read(spoken.with_name("s03.wav"))[0]
    (calibrated,) = package.transcribe(recognisers(task), audio)
    shutil.copy(recognisers(task) / "checkpoints/last.pt", tmp_path / "shared.pt")
    (raw,) = package.transcribe(tmp_path / "shared.pt", audio)
    assert calibrated.calibrated and not raw.calibrated
    assert 0.8 < calibrated.confidence < 1  # the whole validation set was right
    assert 0 < raw.confidence <= 1 and raw.confidence != calibrated.confidence


def test_align_gives_recognised_words_the_same_raw_confidence(w2v, recognisers, spoken):
    shutil.copy(recognisers("ctc") / "checkpoints/last.pt", "shared.pt")
    confidences = []
    for command in ("transcribe", "align"):
        w2v(command, "checkpoint=shared.pt", f"data={spoken}", f"out={command}.jsonl", "workers=0")
        rows = map(json.loads, Path(f"{command}.jsonl").read_text().splitlines())
        confidences.append([word["confidence"] for row in rows for word in row["words"]])
    assert confidences[0] == pytest.approx(confidences[1], abs=0.01)


@both_tasks
def test_a_hotword_wins_and_one_that_cannot_be_spelt_is_named(task, w2v, recognisers, spoken):
    Path("names.txt").write_text("Sixe 10\nZoë\n")
    audio = f"data={spoken.with_name('s03.wav')}"
    said = w2v.shown("transcribe", f"checkpoint={recognisers(task)}", audio, "hotwords=names.txt")
    assert "SIXE" in said and "cannot spell 1 of the 2 hotwords in names.txt: 'zoë'" in said


def test_mistakes_are_refused_before_the_work(w2v, recognisers, trained, spoken, corpus):
    transcribe = ["transcribe", f"checkpoint={recognisers('ctc')}", f"data={spoken}"]
    for arguments, message in {
        (f"checkpoint={trained}",): "w2v finetune",
        (f"out={spoken}",): "is also an input",
        ("lm_weight=[1,2]",): "nothing to sweep",
        ("lm_weight=high",): "give a number",
        ("format=ass",): "format=ass is unknown",
    }.items():
        assert message in w2v.refuses(*transcribe, *arguments)
    assert "WER" not in w2v.shown(*transcribe, f"data={corpus}")
