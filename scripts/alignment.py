"""Reproduces "Alignment" in docs/results.md, through the commands and with a published model."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile as sf
import torch
import torchaudio

from scripts.results import PUBLISHED, Row, print_table, w2v
from w2v.checkpoints import open_checkpoint
from w2v.data.audio.read import read_audio
from w2v.data.index import CorpusIndex
from w2v.data.scan import scan
from w2v.inference.alignments import Alignments
from w2v.text.tokens import Tokens
from w2v.utils.settings import SAMPLE_RATE

MODEL = f"checkpoint=hf:{PUBLISHED}"
_NEAR_SECONDS = 0.05


def word_starts(speech: Path, scratch: Path) -> Iterator[Row]:
    yield "aligner", "words", "starts within 50 ms, %", "median lateness, ms", "ends within, %"
    data = f"data={speech}/test-other"
    w2v("align", MODEL, data, f"out={scratch}/words.jsonl")
    w2v("extract", MODEL, data, "layer=logits", "batch_seconds=20", f"out={scratch}/logits")
    index = scan(f"{speech}/test-other")
    lines = map(json.loads, (scratch / "words.jsonl").read_text().splitlines())
    ours = {line["id"]: [(w["start"], w["end"]) for w in line["words"]] for line in lines}
    theirs = dict(_torchaudio(index, scratch / "logits"))
    reference = Alignments([f"{speech}/alignments/test-other.words.ctm"])
    aligners: dict[str, Any] = {"w2v align": ours, "torchaudio's forced_align": theirs}
    for name, times in aligners.items():
        spans = {u.id: [s[:2] for s in reference.of(u) if s[2][0] not in "<["] for u in index}
        pairs = [(times[key], true) for key, true in spans.items() if len(true) == len(times[key])]
        errors = np.concatenate([np.subtract(*pair) for pair in pairs])
        near = 100 * (np.abs(errors) <= _NEAR_SECONDS + 1e-6).mean(0)
        late = 1000 * np.median(errors[:, 0])
        yield name, len(errors), f"{near[0]:.1f}", f"{late:.0f}", f"{near[1]:.1f}"


def _torchaudio(index: CorpusIndex, logits: Path) -> Iterator[tuple[str, list[tuple[float, ...]]]]:
    """As in its tutorial: a word runs from its first token's frame to its last one's."""
    tokens = Tokens.of(open_checkpoint(f"hf:{PUBLISHED}").outline.vocabulary)
    shift = json.loads((logits / "features.json").read_text())["frame_shift_seconds"]
    for utterance in index:
        scores = torch.from_numpy(np.load(logits / f"{utterance.id}.npy")).log_softmax(1)
        labels = torch.tensor([tokens.encode(tokens.normalise.words(utterance.text))])
        path = torchaudio.functional.forced_align(scores[None], labels, blank=tokens.blank)[0][0]
        yield utterance.id, [(shift * w.start, shift * w.end) for w in tokens.words(path.tolist())]


def long_recording(speech: Path, scratch: Path, model: str, repeats: int) -> Iterator[Row]:
    """Each utterance is a sentence, with a capital, a comma and a full stop."""
    yield "transcript", "minutes", "words in their own utterance, %", "minutes taken", "GiB"
    index = scan(f"{speech}/test-other")
    utterances = list(index) * repeats
    with sf.SoundFile(scratch / "joined.flac", "w", SAMPLE_RATE, 1) as file:
        for utterance in utterances:
            file.write(read_audio(utterance))
    edges = np.cumsum([0, *np.tile(index.samples, repeats)]) / SAMPLE_RATE
    every = np.arange(len(utterances))
    most = np.sort(np.random.default_rng(0).permutation(every)[len(every) // 10 :])
    for name, kept in {"whole": every, "a tenth left out": most}.items():
        sentences = [
            str(utterances[row].text).capitalize().replace(" and ", ", and ") for row in kept
        ]
        (scratch / "joined.txt").write_text(". ".join(sentences) + ".")
        files = f"data={scratch}/joined.flac", f"text={scratch}/joined.txt"
        done = w2v("align", f"checkpoint={model}", *files, f"out={scratch}/joined.jsonl")
        words = json.loads((scratch / "joined.jsonl").read_text())["words"]
        rows = kept.repeat([len(sentence.split()) for sentence in sentences])
        inside = [
            word.get("flag") != "not heard"
            and edges[row] <= word["start"] < word["end"] <= edges[row + 1]
            for word, row in zip(words, rows, strict=True)
        ]
        yield name, f"{edges[-1] / 60:.0f}", f"{100 * np.mean(inside):.1f}", *done.cost


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.alignment", description=__doc__)
    parser.add_argument("data", type=Path, help="holds librispeech/")
    parser.add_argument("table", choices=["starts", "long"])
    parser.add_argument("--repeats", type=int, default=1, help="of test-other, in the long one")
    parser.add_argument("--model", default=f"hf:{PUBLISHED}", help="for the long one")
    options = parser.parse_args()
    speech = options.data.absolute() / "librispeech"
    with tempfile.TemporaryDirectory() as scratch:
        if options.table == "starts":
            print_table(word_starts(speech, Path(scratch)))
        else:
            print_table(long_recording(speech, Path(scratch), options.model, options.repeats))


if __name__ == "__main__":
    main()
