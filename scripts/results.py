"""Reproduces the tables of docs/features.md and docs/finetuning.md.

A run that is missing from the runs folder is trained, and one that was interrupted is resumed.
"""

import argparse
import csv
import json
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from w2v.utils.files import cache_folder

Row = tuple[object, ...]
Timed = tuple[str, float, float]  # a word, its start and its end
ENCODERS = ("wav2vec_small", "conformer_tiny", "wav2vec2_tiny")
PUBLISHED = "facebook/wav2vec2-base-960h"
FEW_DIGITS = ("trainer.max_updates=600", "trainer.batch_seconds=8")
LIGHT_MASKS = ("task.time_mask_share=0.05", "task.channel_mask_share=0.1")
LIBRISPEECH_UPDATES = {"ctc": 2500, "lfmmi": 1200}  # about equal in time
# transformers as its documentation uses it: one utterance at a time, greedy.
_TRANSFORMERS = """
import pathlib, sys, jiwer, soundfile, torch, transformers
model = transformers.Wav2Vec2ForCTC.from_pretrained(sys.argv[1])
processor = transformers.AutoProcessor.from_pretrained(sys.argv[1])
pairs = []
for listing in pathlib.Path(sys.argv[2]).rglob("*.trans.txt"):
    for name, text in (line.split(" ", 1) for line in listing.read_text().splitlines()):
        audio = soundfile.read(listing.with_name(name + ".flac"), dtype="float32")[0]
        with torch.inference_mode():
            logits = model(**processor(audio, sampling_rate=16000, return_tensors="pt")).logits
        pairs.append((text, processor.decode(logits[0].argmax(1))))
print(f"{100 * jiwer.wer(*map(list, zip(*pairs))):.2f}")
"""


def python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def w2v(*arguments: object) -> str:
    print("w2v", *arguments, file=sys.stderr, flush=True)
    return python("-m", "w2v", *arguments)


def rates(checkpoint: object, data: Path, *settings: object) -> dict[str, str]:
    printed = w2v("transcribe", f"checkpoint={checkpoint}", f"data={data}", *settings)
    return dict(re.findall(r"^([CW]ER) (\S+)", printed, re.M))


@dataclass
class Results:
    data: Path
    runs: Path
    encoders: list[str]
    tasks: list[str]

    def __post_init__(self) -> None:
        self.fsdd, self.speech = self.data / "fsdd", self.data / "librispeech"
        self.train, self.test = self.speech / "train-clean-5", self.speech / "test-other"
        self.lexicon = f"lexicon={self.data}/lang/lexicon.txt"
        self.lm = [f"lm={self.data}/lang/3gram.arpa", "unknown_score=null"]

    def pretrained(self, model: str = ENCODERS[0]) -> str:
        w2v("train", f"data={self.train}", f"model={model}", f"run_dir={self.runs / model}")
        return f"checkpoint={self.runs / model}"

    def finetuned(self, name: str, data: Path, *settings: str) -> Path:
        w2v("finetune", f"data={data}", f"run_dir={self.runs / name}", *settings)
        return self.runs / name

    def front_ends(self, *lfmmi_settings: str) -> Iterator[tuple[str, str, list[str]]]:
        for task in self.tasks:
            settings = [f"task={task}", *(lfmmi_settings if task == "lfmmi" else ())]
            yield task, "pre-trained", [*settings, self.pretrained()]
            yield task, "log-mel", settings

    def probes(self) -> Iterator[Row]:
        yield "model", "probe", "pre-trained", "random weights", "log-mel"
        phones = [
            self.speech / "alignments" / f"{s.name}.phones.ctm" for s in (self.train, self.test)
        ]
        probes = {
            "digits": [f"train=[{self.fsdd}/train.tsv,{self.fsdd}/test.tsv]"],
            "phones": [
                f"train={self.train}",
                f"test={self.test}",
                "alignments=[{},{}]".format(*phones),
            ],
        }
        for model in self.encoders:
            checkpoint = self.pretrained(model)
            for name, lists in probes.items():
                out = self.runs / model / f"{name}.json"
                w2v("probe", checkpoint, f"out={out}", *lists)
                scores = json.loads(out.read_text())
                sources = ("trained", "random weights", "log-mel")
                yield model, name, *(f"{scores[source]:.1%}" for source in sources)

    def digits(self) -> Iterator[Row]:
        yield "criterion", "front end", "WER", "minutes of updates"
        for task, front, settings in self.front_ends():
            run = self.finetuned(f"digits-{task}-{front}", self.fsdd / "train.tsv", *settings)
            yield task, front, rates(run, self.fsdd / "test.tsv")["WER"], _minutes(run)

    def few_digits(self) -> Iterator[Row]:
        yield "tested on", "pre-trained", "random weights", "log-mel"
        rows = [
            row
            for name in ("train.tsv", "test.tsv")
            for row in csv.DictReader((self.fsdd / name).read_text().splitlines(), delimiter="\t")
        ]
        speakers = sorted({row["speaker"] for row in rows})
        starts = {"pre-trained": self.pretrained(), "random": f"model={ENCODERS[0]}"}
        starts["log-mel"] = "model=log_mel"
        for seed in (1, 2, 3):
            held = speakers[2 * seed - 2 : 2 * seed]
            first_takes = [row for row in rows if re.search(r"_\d\.", row["path"])]
            train = self._list(
                f"few-{seed}-train", [r for r in first_takes if r["speaker"] not in held]
            )
            test = self._list(f"few-{seed}-test", [r for r in rows if r["speaker"] in held])
            runs = [
                self.finetuned(f"few-{seed}-{name}", train, start, f"seed={seed}", *FEW_DIGITS)
                for name, start in starts.items()
            ]
            yield ", ".join(held), *(rates(run, test)["WER"] for run in runs)

    def librispeech(self) -> Iterator[Row]:
        yield "criterion", "front end", "CER", "WER", "CER with the LM", "WER with it"
        for task, front, settings in self.front_ends(self.lexicon):
            recipe = *LIGHT_MASKS, f"trainer.max_updates={LIBRISPEECH_UPDATES[task]}"
            run = self.finetuned(f"librispeech-{task}-{front}", self.train, *settings, *recipe)
            found = [rates(run, self.test, *lm).values() for lm in ([], self.lm)]
            yield task, front, *found[0], *found[1]

    def published(self) -> Iterator[Row]:
        yield "decoder", "WER", "seconds, launch included", "word starts", "word ends"
        rates(f"hf:{PUBLISHED}", next(self.test.rglob("*.flac")))  # so that no download is timed
        started = time.monotonic()
        wer = python("-c", _TRANSFORMERS, PUBLISHED, self.test).strip()
        yield "transformers", wer, round(time.monotonic() - started), "", ""
        decoders = {"greedy": [], "LM": self.lm, "LM and lexicon": [*self.lm, self.lexicon]}
        for name, settings in decoders.items():
            started, out = time.monotonic(), self.runs / "published.ctm"
            wer = rates(f"hf:{PUBLISHED}", self.test, f"out={out}", *settings)["WER"]
            errors = _time_errors(out, self.speech / "alignments" / "test-other.words.ctm")
            yield name, wer, round(time.monotonic() - started), *errors

    def _list(self, name: str, rows: list[dict[str, str]]) -> Path:
        lines = (f"{self.fsdd / row['path']}\t{row['text']}\n" for row in rows)
        (path := self.runs / f"{name}.tsv").write_text("path\ttext\n" + "".join(lines))
        return path


def _minutes(run: Path) -> str:
    seconds, done = 0.0, 0
    for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        phases = ("data_wait", "forward", "backward", "reduce", "optimizer")
        seconds += (row["update"] - done) * sum(row[f"{phase}_seconds"] for phase in phases)
        done = row["update"]
    return f"{seconds / 60:.1f}"


def _time_errors(found: Path, aligned: Path) -> Iterator[str]:
    """For the starts and the ends of the words that are right."""
    sides: list[dict[str, list[Timed]]] = [defaultdict(list) for _ in range(2)]
    for side, file in zip(sides, (found, aligned), strict=True):
        for name, _, start, length, word in map(str.split, file.read_text().splitlines()):
            side[Path(name).name].append((word, float(start), float(start) + float(length)))
    pairs: list[tuple[Timed, Timed]] = []
    for name, theirs in sides[1].items():
        ours = sides[0][name]
        for block in Levenshtein.editops(
            *([w[0] for w in s] for s in (ours, theirs))
        ).as_matching_blocks():
            pairs += zip(ours[block.a :][: block.size], theirs[block.b :], strict=False)
    for edge in (1, 2):
        errors = [1000 * (float(a[edge]) - float(b[edge])) for a, b in pairs]
        near = sum(abs(error) <= 100 for error in errors) / len(errors)
        yield f"median {statistics.median(errors):+.0f} ms, {near:.0%} within 100 ms"


def main() -> None:
    tables = ["probes", "digits", "few_digits", "librispeech", "published"]
    parser = argparse.ArgumentParser("python -m scripts.results", description=__doc__)
    parser.add_argument("data", type=Path, help="holds librispeech/, fsdd/ and lang/")
    parser.add_argument("--runs", type=Path, default=cache_folder() / "runs")
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--encoders", nargs="+", choices=ENCODERS, default=ENCODERS)
    parser.add_argument("--tasks", nargs="+", choices=["ctc", "lfmmi"], default=["ctc", "lfmmi"])
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    results = Results(options.data.absolute(), options.runs, options.encoders, options.tasks)
    for table in options.only:
        print(f"\n{table}\n")
        for number, row in enumerate(getattr(results, table)()):
            print("|", " | ".join(map(str, row)), "|", flush=True)
            if not number:
                print("| --- " * len(row) + "|")


if __name__ == "__main__":
    main()
