"""Reproduces "What pre-training buys" in docs/results.md, and draws its plot.

What is missing from the runs folder is made, and what was interrupted is resumed. Give each job one
thread (OMP_NUM_THREADS=1), and start the slowest first: `--only teacher`.
"""

import argparse
import json
import re
import statistics
import sys
import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import soundfile as sf

from scripts.benchmark.evaluation import labels_of
from scripts.results import W2V_BERT, Row, print_table, probe_rows, rates, w2v
from w2v.checkpoints import open_checkpoint
from w2v.data.audio.read import read_audio
from w2v.data.augment import NOISE, ROOMS, AugmentConfig, Augmenter
from w2v.data.batch import Example
from w2v.data.plan import Piece
from w2v.data.scan import scan
from w2v.data.selection import Selection
from w2v.evaluation.scores import BASELINES, SCORES, Scores, best_layer
from w2v.inference.extract import load_featurizer
from w2v.inference.featurizer import InferenceConfig
from w2v.ops.backend import tuned_for
from w2v.utils.cache import cache_folder
from w2v.utils.settings import SAMPLE_RATE

DOCS = Path(__file__).resolve().parents[1] / "docs"
CONTRASTIVE = ("wav2vec_tiny", "wav2vec2_tiny", "conformer_tiny", "wav2vec_small")
PREDICTIVE = ("best_rq_small", "dinosr_small", "mfcc", "round2", "teacher", "longer")
STARTS = ("log_mel", "random", *PREDICTIVE, *CONTRASTIVE)
SECOND_ROUND_LAYER = "block.4"
# Its later layers and fp32 would take several times as long.
W2V_BERT_SCORED = ("layer=[block.10,block.13]", "precision=int8", "batch_seconds=15")
SPEEDS = "augment.speeds=[0.85,0.9,0.95,1,1.05,1.1,1.15]"
UNTIL_FLAT = ("trainer.max_updates=6000", "trainer.validate_every=500", "trainer.early_stop=null")


@dataclass
class Study:
    data: Path
    runs: Path

    def __post_init__(self) -> None:
        self.speech = self.data / "librispeech"
        self.audio = f"data=[{self.speech}/train-clean-5,{self.speech}/more-shards]"
        self.dev = self.speech / "dev.tsv"
        self._done: set[str] = set()

    def units(self, name: str) -> Path:
        if name == "teacher":
            # The features are kept, as the teacher takes an hour and k-means a few minutes.
            layer = (f"checkpoint=hf:{W2V_BERT}", "layer=block.13", "precision=int8")
            w2v("extract", *layer, self.audio, f"out={self.runs}/w2v-bert", "batch_seconds=15")
            source = [f"features={self.runs}/w2v-bert", "clusters=256"]
        elif name == "round2":
            layer_of = f"checkpoint={self.pretrained('mfcc')}", f"layer={SECOND_ROUND_LAYER}"
            source = [*layer_of, "clusters=100"]
        else:
            source = []
        phones = f"alignments={self.speech}/alignments/train-clean-5.phones.ctm"
        done = w2v("units", self.audio, *source, phones, f"out={self.runs}/units-{name}")
        print(f"{name}:", *re.findall(r"^(?:perplexity|phone purity).*", done.printed, re.M))
        return self.runs / f"units-{name}"

    def pretrained(self, name: str) -> Path:
        if name in self._done:
            return self.runs / name
        self._done.add(name)
        settings = [f"model={name}"]
        if name in ("mfcc", "round2", "teacher"):
            settings = ["model=hubert_small", f"units={self.units(name)}"]
        elif name == "longer":
            start = f"init_from={self.pretrained('teacher')}"
            settings = ["model=hubert_small", start, f"units={self.runs}/units-teacher", SPEEDS]
        done = w2v("train", self.audio, *settings, f"run_dir={self.runs / name}")
        # A line for each launch. CPU time does not depend on what else the machine runs.
        with open(self.runs / f"{name}.cpu", "a") as spent:
            print(done.cpu_seconds, file=spent)
        return self.runs / name

    def finetuned(self, name: str, variant: str = "", *more: str) -> Path:
        if name == "log_mel":
            start = ["recipe=basic", "head=conv", SPEEDS, *UNTIL_FLAT]
        elif name == "random":
            start = ["model=best_rq_small", "recipe=full", "optim.lr=2e-3", *UNTIL_FLAT]
        else:  # each with the recipe that the manual gives it
            recipe = "frozen" if name in CONTRASTIVE else "full"
            start = [f"checkpoint={self.pretrained(name)}", f"recipe={recipe}"]
        run = self.runs / f"{name}-asr{variant}"
        labels = f"data={self.speech}/ten-minutes.tsv", f"valid={self.dev}"
        w2v("finetune", *labels, *start, *more, f"run_dir={run}")
        # The manual's figure for log-mel is that of the last weights.
        return run / "checkpoints" / "last.pt" if name == "log_mel" else run

    def recognisers(self, names: list[str], with_test: bool) -> Iterator[Row]:
        yield "start", "minutes of pre-training", "dev CER", "test CER"
        for name in names:
            run = self.finetuned(name)
            earlier = {"longer": ["teacher"], "round2": ["mfcc"]}.get(name, [])
            spent = [self.runs / f"{step}.cpu" for step in (*earlier, name) if step in self._done]
            minutes = round(sum(np.loadtxt(file).sum() for file in spent) / 60)
            test = rates(run, self.speech / "test-other")["CER"] if with_test else ""
            yield name, minutes, rates(run, self.dev)["CER"], test

    def probes(self, names: list[str]) -> Iterator[Row]:
        yield "start", "probe", "pre-trained", "random weights", "log-mel"
        for name in names:
            yield from probe_rows(self.pretrained(name), self.data)

    def evaluated(self, name: str) -> Scores:
        """Each score of a start's best layer on test-other. Both baselines are best_rq_small's."""
        baseline = {"random": "random weights", "log_mel": "log-mel"}.get(name)
        start = "best_rq_small" if baseline else name
        if not (out := self.runs / f"{start}.scores.json").exists():
            model = [f"checkpoint={self.runs / start}"]
            if start == "w2v-bert":
                model = [f"checkpoint=hf:{W2V_BERT}", *W2V_BERT_SCORED]
            labels = [f"{key}={path}" for key, path in labels_of(self.speech, "test-other").items()]
            baselines = f"baselines={start == 'best_rq_small'}"
            done = w2v("evaluate", *model, *labels, baselines, f"out={out}")
            print(done.printed, f"{done.cpu_seconds:.0f} CPU seconds", file=sys.stderr)
        rows = json.loads(out.read_text())
        layers = {layer: scores for layer, scores in rows.items() if layer not in BASELINES}
        return rows.get(baseline) or {key: layers[best_layer(layers, key)][key] for key in SCORES}

    def scores(self, cers: dict[str, float]) -> Iterator[Row]:
        """`w2v evaluate` beside the fine-tuned CERs. A correlation of 1 means the same order."""
        yield "start", "fine-tuned dev CER", *(score.title for score in SCORES.values())
        scores = {}
        for name, cer in cers.items():
            scores[name] = self.evaluated(name)
            yield name, cer, *(f"{scores[name][key]:.{SCORES[key].digits}f}" for key in SCORES)
        for title, left_out in ("rank correlation", None), ("without w2v-bert", "w2v-bert"):
            names = [name for name in cers if name != left_out]
            correlations = [
                spearman([cers[name] for name in names], [scores[name][key] for name in names])
                * (1 if score.lower_is_better else -1)
                for key, score in SCORES.items()
            ]
            yield title, "", *(f"{correlation:.2f}" for correlation in correlations)

    def speed(self) -> Iterator[Row]:
        """On one utterance of the dev set, the best of three passes."""
        yield "model", "audio s/s"
        example = Example(utterance := scan(str(self.dev))[0], read_audio(utterance))
        teacher = f"hf:{W2V_BERT}", "block.13"
        student = str(self.pretrained("teacher")), "c"
        for (name, layer), precision in (teacher, "fp32"), (teacher, "int8"), (student, "fp32"):
            config = InferenceConfig(device="cpu", precision=precision)
            featurizer = load_featurizer(open_checkpoint(name), layer, config)
            with tuned_for(featurizer.device):
                seconds = min(timeit.repeat(partial(featurizer.one, example), number=1, repeat=3))
            yield f"{name} in {precision}", f"{len(example.audio) / SAMPLE_RATE / seconds:.1f}"

    def noise(self, name: str) -> Iterator[Row]:
        """Every third kind of noise, and every third room, is kept for the test."""
        yield "fine-tuned", "clean dev CER", "with unheard noise and rooms"
        lists = {}
        for key, folder in {NOISE: "noise", ROOMS: "rir"}.items():
            files = sorted((self.data / folder).glob("*.flac"))
            unheard = sorted({file.name.split("_")[0] for file in files})[::3]
            for is_heard in (True, False):
                lines = [
                    f"{file}\n"
                    for file in files
                    if (file.name.split("_")[0] in unheard) != is_heard
                ]
                lists[key, is_heard] = (
                    self.runs / f"{folder}-{'heard' if is_heard else 'unheard'}.txt"
                )
                lists[key, is_heard].write_text("".join(lines))
        noisy = self._corrupted({key: lists[key, False] for key in (NOISE, ROOMS)})
        heard = [f"{key}={lists[key, True]}" for key in (NOISE, ROOMS)]
        runs = {"clean": self.finetuned(name), "augmented": self.finetuned(name, "-noise", *heard)}
        for how, run in runs.items():
            yield how, rates(run, self.dev)["CER"], rates(run, noisy)["CER"]

    def _corrupted(self, clips: dict[str, Path]) -> Path:
        """The dev set, each utterance in a room and with noise 5 to 15 dB below it."""
        index = scan(str(self.dev))
        rows = np.arange(len(index))
        config = AugmentConfig(noise_prob=1, room_prob=1, noise_snr=[5, 15])
        everything = Selection(index, rows, index.samples, rows, rows)
        augmenter = Augmenter(
            config, {key: scan(str(path)) for key, path in clips.items()}, everything
        )
        (folder := self.runs / "noisy-dev").mkdir(exist_ok=True)
        for row, utterance in enumerate(index):
            audio = augmenter.corrupt(Piece.of(index, row, None, (row,)), read_audio(utterance))
            sf.write(folder / f"{row}.wav", audio, SAMPLE_RATE, "FLOAT")
        lines = (f"{row}.wav\t{utterance.text}\n" for row, utterance in enumerate(index))
        (folder / "list.tsv").write_text("path\ttext\n" + "".join(lines))
        return folder / "list.tsv"


def spearman(x: list[float], y: list[float]) -> float:
    """The correlation of their ranks. Equal values share a rank."""
    ranks = [np.sign(np.subtract.outer(values, values)).sum(1).tolist() for values in (x, y)]
    return statistics.correlation(ranks[0], ranks[1])


def draw_plot() -> None:
    """From the table in the manual, so that its rows may come from different days."""
    from matplotlib.figure import Figure

    section = (DOCS / "results.md").read_text().split("## What pre-training buys")[1]
    table = section.split("| --- |\n", 1)[1].split("\n\n")[0]
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for line in table.splitlines():
        name, minutes, cer = (cell.strip(" *").replace("`", "") for cell in line.split("|")[1:4])
        if float(minutes):
            axes.plot(float(minutes), float(cer), "o", label=name)
        else:
            axes.axhline(
                float(cer), color="grey", linestyle=":" if "mel" in name else "--", label=name
            )
    axes.set(
        xlabel="minutes of pre-training on one core", ylabel="dev CER, from 10 minutes of labels"
    )
    axes.set_xlim(left=0)
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    figure.savefig(DOCS / "pretraining.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.pretraining", description=__doc__)
    parser.add_argument("data", type=Path, help="holds librispeech/, fsdd/, noise/ and rir/")
    parser.add_argument(
        "table", choices=["recognisers", "probes", "scores", "noise", "speed", "plot"]
    )
    parser.add_argument("--runs", type=Path, default=cache_folder() / "runs" / "pretraining")
    parser.add_argument("--only", nargs="+", choices=STARTS)
    parser.add_argument("--test", action="store_true", help="score test-other too")
    parser.add_argument(
        "--cer",
        nargs="+",
        metavar="START=CER",
        help="for scores: finished starts or w2v-bert, each with its fine-tuned CER",
    )
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    study = Study(options.data.absolute(), options.runs.absolute())
    if options.table == "recognisers":
        print_table(study.recognisers(options.only or list(STARTS), options.test))
    elif options.table == "probes":
        print_table(study.probes(options.only or ["best_rq_small", "teacher"]))
    elif options.table == "scores":
        pairs = (word.split("=") for word in options.cer or parser.error("scores needs --cer"))
        print_table(study.scores({name: float(cer) for name, cer in pairs}))
    elif options.table == "noise":
        print_table(study.noise((options.only or ["teacher"])[0]))
    elif options.table == "speed":
        print_table(study.speed())
    else:
        draw_plot()


if __name__ == "__main__":
    main()
