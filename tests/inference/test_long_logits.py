"""A long recording with thousands of tokens is decoded without all of its logits in memory."""

import resource
from pathlib import Path

import numpy as np
import pytest
import soundfile as sf
import torch

import w2v as package
from tests.helpers import finish, make_task, speech, start
from w2v.data.utterance import Utterance
from w2v.inference import scoring
from w2v.models.recogniser import Recogniser

# The last line of standard error is the peak resident memory, in KiB.
MEASURED = """
import atexit, resource, sys
from w2v.cli.main import main
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr))
main()
"""


def recogniser(characters, folder, name="ctc"):
    """With random weights, and a text in which each character is a word."""
    text = " ".join(chr(0x4E00 + number) for number in range(characters))
    (folder / "text.txt").write_text(text + "\n")
    task = make_task({"name": name}, "log_mel")
    task.set_vocabulary(task.build_vocabulary([Utterance("a", "", text)]))
    with torch.no_grad():
        task.readout.head.output.weight *= 30  # as sure of itself as a trained model
    return Recogniser(task.model, task.readout, {"name": name}, task.vocabulary)


@pytest.mark.parametrize(
    ("task", "search"),
    [
        ("ctc", {}),
        ("ctc", {"lm": "text.txt", "beam": 5}),
        ("lfmmi", {"beam": 5}),
    ],
    ids=["greedy", "beam", "chain"],
)
def test_the_words_are_those_of_the_whole_array(task, search, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = recogniser(400, tmp_path, task)
    audio = np.tile(speech(16_000), 41)
    (whole,) = package.transcribe(model, audio, **search)
    monkeypatch.setattr(scoring, "_MOST_LOGITS", 0)
    assert scoring.LongLogits.suit(model, len(audio))
    assert package.transcribe(model, audio, **search) == [whole]
    assert len(whole.words) > 10 or len(whole.text) > 10


@pytest.mark.optin
@pytest.mark.parametrize(
    ("task", "search"),
    [
        ("ctc", []),
        ("ctc", ["lm=text.txt"]),
        ("lfmmi", ["beam=5"]),
    ],
    ids=["greedy", "beam", "chain"],
)
def test_an_hour_with_5000_characters_stays_under_2_gib(task, search, tmp_path):
    package.save(recogniser(5000, tmp_path, task), tmp_path / "model.pt")
    with sf.SoundFile(tmp_path / "hour.wav", "w", 16_000, 1) as file:
        minute = speech(60 * 16_000)
        for _ in range(60):
            file.write(minute)

    def cap():  # above the limit, as it also counts memory that is reserved and never used
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))

    command = "transcribe", "checkpoint=model.pt", "data=hour.wav", "out=hour.txt", "device=cpu"
    process = start(*command, *search, program=("-c", MEASURED), cwd=tmp_path, preexec_fn=cap)
    done = finish(process, timeout=1200)
    assert done.returncode == 0, done.stderr
    peak = int(done.stderr.split()[-1]) / 2**20
    print(f"peak: {peak:.2f} GiB")
    assert peak < 2
    assert len(Path(tmp_path, "hour.txt").read_text()) > 1000
