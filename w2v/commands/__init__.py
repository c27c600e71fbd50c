"""One module a command, with its settings as `Config` and its work as `run`.

A module is imported only when its command runs, so that `w2v --help` answers at once.
"""

import importlib
from types import ModuleType
from typing import NamedTuple


class Command(NamedTuple):
    module: str
    purpose: str

    def load(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.module}")


COMMANDS = {
    "check": Command("check.command", "audit a corpus and print the plan"),
    "doctor": Command("doctor.command", "check this machine, and time a few updates of a run"),
    "prepare": Command(
        "prepare", "convert a corpus to FLAC shards, and cut long recordings at pauses"
    ),
    "units": Command("units", "label each frame by k-means, for HuBERT"),
    "train": Command("train", "pre-train, or resume a run"),
    "finetune": Command("train", "train a recogniser or a classifier, or resume a run"),
    "transcribe": Command("transcribe", "turn audio into words or subtitles, and score them"),
    "align": Command(
        "align", "give a known transcript's words their times, or cut it into segments"
    ),
    "classify": Command("classify", "give each utterance a label, and score the labels"),
    "report": Command("report", "write a run's curves and verdict as one HTML page"),
    "extract": Command("extract", "write features for a corpus"),
    "evaluate": Command("evaluate", "score every layer of an encoder, beside two baselines"),
    "probe": Command("probe", "fit a linear classifier on frozen features, beside two baselines"),
    "export": Command("export", "convert a checkpoint for fairseq, Hugging Face, ONNX or Kaldi"),
}
