"""Reproduces the tables of recognition in docs/results.md.

A run that is missing from the runs folder is trained, and one that was interrupted is resumed.
"""

import argparse
import csv
import itertools
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from w2v.decoding.confidence import are_right
from w2v.decoding.language_model import load_ngrams
from w2v.text.normalise import Normaliser, fold
from w2v.utils.cache import cache_folder

Row = tuple[object, ...]
Labelled = dict[str, str]  # a row of a list
Timed = tuple[str, float, float]  # a word, its start and its end
W2V_BERT = "facebook/w2v-bert-2.0"
PUBLISHED = "facebook/wav2vec2-base-960h"
# That model was trained on dev.tsv's speakers, so these of test-other are its dev set.
PUBLISHED_DEV = ("367", "533", "1688")
_BOOKS_FORM = Normaliser.from_setting("all")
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


class Done(NamedTuple):
    printed: str
    seconds: float
    peak_bytes: int  # of the largest process
    cpu_seconds: float

    @property
    def rates(self) -> dict[str, str]:
        return dict(re.findall(r"^([CW]ER) (\S+)", self.printed, re.M))

    @property
    def cost(self) -> Row:
        return f"{self.seconds / 60:.1f}", f"{self.peak_bytes / 2**30:.1f}"


def python(*arguments: object, with_log: bool = False) -> Done:
    command = [sys.executable, *map(str, arguments)]
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as out:
        process = subprocess.Popen(command, stdout=out, stderr=out if with_log else None)
        _, status, usage = os.wait4(process.pid, 0)  # Popen.wait would drop the usage
        out.seek(0)
        seconds, cpu_seconds = time.monotonic() - started, usage.ru_utime + usage.ru_stime
        done = Done(out.read(), seconds, 1024 * usage.ru_maxrss, cpu_seconds)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{done.printed[-2000:]}")
    return done


def w2v(*arguments: object) -> Done:
    print("w2v", *arguments, file=sys.stderr, flush=True)
    return python("-m", "w2v", *arguments, with_log=True)


def rates(checkpoint: object, data: Path, *settings: object) -> dict[str, str]:
    return w2v("transcribe", f"checkpoint={checkpoint}", f"data={data}", *settings).rates


@dataclass
class Results:
    data: Path
    runs: Path

    def __post_init__(self) -> None:
        self.fsdd, self.speech = self.data / "fsdd", self.data / "librispeech"
        self.test = self.speech / "test-other"
        self.books = f"lm={self.data}/lang/books-19c.txt.gz"

    def ten_minutes(self) -> Iterator[Row]:
        yield "language", "command", "set", "CER", "WER", "minutes", "peak GiB"
        malayalam = self.data / "malayalam"
        languages = {
            "English": (self.speech / "ten-minutes.tsv", self.speech / "dev.tsv", self.test),
            "Malayalam": (malayalam / "train.tsv", malayalam / "dev.tsv", malayalam / "test.tsv"),
        }
        for language, (train, dev, test) in languages.items():
            run = self.runs / f"w2v-bert-{language.lower()}"
            start = f"checkpoint=hf:{W2V_BERT}"
            labels = f"data={train}", f"valid={dev}", "normalise=case"
            done = w2v("finetune", start, *labels, f"run_dir={run}")
            yield language, "finetune", "", "", "", *done.cost
            decoders = {"greedy": "lm=null"}
            decoders |= {"books": self.books} if language == "English" else {}
            for (name, data), (decoder, lm) in itertools.product(
                {"dev": dev, "test": test}.items(), decoders.items()
            ):
                done = w2v("transcribe", f"checkpoint={run}", f"data={data}", lm)
                yield language, f"transcribe {decoder}", name, *done.rates.values(), *done.cost

    def self_training(self) -> Iterator[Row]:
        yield "recogniser", "decoder", "dev CER", "dev WER", "test CER", "test WER"
        labels, dev = self.speech / "ten-minutes.tsv", self.speech / "dev.tsv"
        run, small = self.runs / "self-trained", self.runs / "small-student"
        start = f"checkpoint=hf:{W2V_BERT}", f"data={labels}", f"valid={dev}"
        w2v("finetune", *start, f"unlabelled={self._unlabelled()}", self.books, f"run_dir={run}")
        both = f"data=[{labels},{run}/self-training/transcripts.tsv]", f"valid={dev}"
        length = "trainer.batch_seconds=30", "trainer.max_updates=4000", "task.unfreeze_after=0"
        w2v("finetune", "model=best_rq_small", "recipe=full", *both, *length, f"run_dir={small}")
        for recogniser, lm in itertools.product((run, small), ("lm=null", self.books)):
            scores = (rates(recogniser, data, lm).values() for data in (dev, self.test))
            yield recogniser.name, lm, *itertools.chain(*scores)

    def adapting(self) -> Iterator[Row]:
        yield "labels", "settings", "WER on digits", "WER on seven speakers", "minutes", "peak GiB"
        start, digits = f"hf:{PUBLISHED}", self.fsdd / "test.tsv"
        others = self._list("other-speakers", self._other_rows())
        yield "none", "", rates(start, digits)["WER"], rates(start, others)["WER"], "", ""
        rows = self._digits("train.tsv")
        takes = self._list("takes", [r for r in rows if re.search(r"_[56]\.", r["path"])])
        unguarded = ["optim.lr=1e-4", "task.mask_prob=0.1", "task.final_separator=false"]
        for name, settings in {"default": [], "unguarded": unguarded}.items():
            run = self.runs / f"adapted-{name}"
            given = f"checkpoint={start}", f"data={takes}", f"run_dir={run}", *settings
            cost = w2v("finetune", *given).cost
            errors = rates(run, digits)["WER"], rates(run, others)["WER"]
            yield "120 digits", " ".join(settings) or name, *errors, *cost

    def confidence(self) -> Iterator[Row]:
        """This needs the English run of `ten_minutes`."""
        yield "decoder", "area under the ROC curve", "calibration error"
        references = [row for rows in self._speakers().values() for row in rows]
        for decoder, lm in {"greedy": "lm=null", "books": self.books}.items():
            heard = self._heard(self.runs / "w2v-bert-english", references, lm)
            chances = np.array([word["confidence"] for _, words in heard for word in words])
            is_right = np.concatenate([are_right(_texts(w), text, fold) for text, w in heard]) > 0
            area = (chances[is_right, None] > chances[~is_right]).mean()
            tenths = (10 * chances).astype(int).clip(max=9)
            error = abs(np.bincount(tenths, is_right - chances)).sum() / len(chances)
            yield decoder, f"{area:.3f}", f"{error:.3f}"

    def hotwords(self) -> Iterator[Row]:
        yield "settings", "WER", "rare words found", "WER of the other words"
        references = self._other_rows()
        sentences = (self.data / "lang/lm-text.txt").read_text().splitlines(keepends=True)
        (small := self.runs / "40-sentences.txt").write_text("".join(sentences[:40]))
        known = set(load_ngrams(self.books.removeprefix("lm="), None, _BOOKS_FORM, 4).words)
        said = {word for row in references for word in fold.words(row["text"])}
        rare = said - known
        unsaid = sorted(set(fold.words("".join(sentences))) - known - said)
        listed = [*sorted(rare), *random.Random(0).sample(unsaid, len(rare))]
        (names := self.runs / "hotwords.txt").write_text("\n".join(listed))
        hot = f"hotwords={names}"
        for settings in ([], [f"lm={small}"], [self.books], [hot], [self.books, hot]):
            counts = Counter[str]()
            for text, words in self._heard(f"hf:{PUBLISHED}", references, *settings):
                reference = fold.words(text)
                counts.update("rare" if word in rare else "other" for word in reference)
                for edit in Levenshtein.editops(reference, _texts(words)):
                    is_rare = edit.tag != "insert" and reference[edit.src_pos] in rare
                    counts["missed" if is_rare else "wrong"] += 1
            wer = (counts["missed"] + counts["wrong"]) / (counts["rare"] + counts["other"])
            found = f"{counts['rare'] - counts['missed']} of {counts['rare']}"
            yield (
                " ".join(settings),
                f"{wer:.1%}",
                found,
                f"{counts['wrong'] / counts['other']:.1%}",
            )

    def published(self) -> Iterator[Row]:
        yield "decoder", "WER", "seconds, launch included", "word starts", "word ends"
        rates(f"hf:{PUBLISHED}", next(self.test.rglob("*.flac")))  # so that no download is timed
        done = python("-c", _TRANSFORMERS, PUBLISHED, self.test)
        yield "transformers", done.printed.strip(), round(done.seconds), "", ""
        out = self.runs / "published.ctm"
        done = w2v("transcribe", f"checkpoint=hf:{PUBLISHED}", f"data={self.test}", f"out={out}")
        errors = _time_errors(out, self.speech / "alignments" / "test-other.words.ctm")
        yield "w2v", done.rates["WER"], round(done.seconds), *errors

    def _unlabelled(self) -> Path:
        """A folder with the training audio alone, without any transcript."""
        (folder := self.runs / "recordings").mkdir(exist_ok=True)
        if not any(folder.iterdir()):
            for file in (self.speech / "train-clean-5").rglob("*.flac"):
                shutil.copy(file, folder)
            for shard in (self.speech / "more-shards").glob("*.tar"):
                with tarfile.open(shard) as tar:
                    audio = [member for member in tar if member.name.endswith(".mp3")]
                    tar.extractall(folder, audio, filter="data")
        return folder

    def _digits(self, name: str) -> list[Labelled]:
        rows = csv.DictReader((self.fsdd / name).read_text().splitlines(), delimiter="\t")
        return [row | {"path": str(self.fsdd / row["path"])} for row in rows]

    def _speakers(self) -> dict[str, list[Labelled]]:
        """test-other's utterances."""
        speakers = defaultdict(list)
        for listing in sorted(self.test.rglob("*.trans.txt")):
            for name, text in (line.split(" ", 1) for line in listing.read_text().splitlines()):
                row = {"path": str(listing.with_name(f"{name}.flac")), "text": text}
                speakers[name.split("-")[0]].append(row)
        return speakers

    def _other_rows(self) -> list[Labelled]:
        speakers = self._speakers()
        return [row for name in speakers if name not in PUBLISHED_DEV for row in speakers[name]]

    def _heard(
        self, checkpoint: object, rows: list[Labelled], *settings: str
    ) -> list[tuple[str, list[dict[str, Any]]]]:
        """Each row's reference, with the words of `transcribe format=jsonl`."""
        out = self.runs / "heard.jsonl"
        rates(checkpoint, self._list("heard", rows), f"out={out}", *settings)
        lines = map(json.loads, out.read_text().splitlines())
        return [(row["text"], line["words"]) for row, line in zip(rows, lines, strict=True)]

    def _list(self, name: str, rows: list[Labelled]) -> Path:
        lines = (f"{row['path']}\t{row['text']}\n" for row in rows)
        (path := self.runs / f"{name}.tsv").write_text("path\ttext\n" + "".join(lines))
        return path


def _texts(words: list[dict[str, Any]]) -> list[str]:
    return [fold(word["text"]) for word in words]


def probe_rows(run: Path, data: Path) -> Iterator[Row]:
    speech = data / "librispeech"
    train, test = "train-clean-5", "test-other"
    phones = ",".join(f"{speech}/alignments/{name}.phones.ctm" for name in (train, test))
    probes = {
        "digits": [f"train=[{data}/fsdd/train.tsv,{data}/fsdd/test.tsv]"],
        "phones": [f"train={speech / train}", f"test={speech / test}", f"alignments=[{phones}]"],
    }
    for name, lists in probes.items():
        out = run / f"{name}.json"
        w2v("probe", f"checkpoint={run}", f"out={out}", *lists)
        scores = json.loads(out.read_text())
        sources = ("trained", "random weights", "log-mel")
        yield run.name, name, *(f"{scores[source]:.1%}" for source in sources)


def print_table(rows: Iterator[Row]) -> None:
    for number, row in enumerate(rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
        if not number:
            print("| --- " * len(row) + "|")


def _time_errors(timed: Path, aligned: Path) -> Iterator[str]:
    """For the starts and the ends of the words that are right."""
    sides: list[dict[str, list[Timed]]] = [defaultdict(list) for _ in range(2)]
    for side, file in zip(sides, (timed, aligned), strict=True):
        for name, _, start, length, word, *_ in map(str.split, file.read_text().splitlines()):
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
    tables = ["ten_minutes", "adapting", "confidence", "hotwords", "self_training", "published"]
    parser = argparse.ArgumentParser("python -m scripts.results", description=__doc__)
    parser.add_argument("data", type=Path, help="holds librispeech/, malayalam/, fsdd/ and lang/")
    parser.add_argument("--runs", type=Path, default=cache_folder() / "runs")
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    results = Results(options.data.absolute(), options.runs)
    for table in options.only:
        print(f"\n{table}\n")
        print_table(getattr(results, table)())


if __name__ == "__main__":
    main()
