"""From audio to words with their times, through a fine-tuned checkpoint."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from w2v.checkpoints.loading import load_pretrained
from w2v.data.batch import Example
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.scan import scan
from w2v.data.source import SourceConfig
from w2v.data.utterance import Utterance
from w2v.decoding.beam_search import BeamSearch
from w2v.decoding.chain import ChainUnits
from w2v.decoding.graph_search import GraphSearch
from w2v.errors import W2VError, require
from w2v.inference.featurizer import Featurizer, read_groups
from w2v.models.asr.recogniser import LOGITS, Recogniser
from w2v.text.lexicon import read_lexicon
from w2v.text.tokens import Span, Tokens
from w2v.utils.devices import DEVICES, DTYPES, capability_of, pick_device, pick_precision
from w2v.utils.settings import SAMPLE_RATE, as_paths, check_choice, check_range, from_dict

Search = Callable[[np.ndarray, float, float], list[Span]]  # logits, LM weight, word score
_CPU_BATCH_SECONDS, _GPU_BATCH_SECONDS = 20.0, 200.0  # more would leave a CPU's cache
_MOST_SETTINGS = 400


class Word(NamedTuple):
    text: str
    start: float  # seconds into the utterance
    end: float


@dataclass
class Transcript:
    id: str
    words: list[Word] = field(default_factory=list)
    problem: str | None = None  # why the audio could not be used

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


@dataclass
class DecodingConfig(SourceConfig):
    lexicon: str | None = None
    lm: str | None = None  # an ARPA file; for CTC also a KenLM binary
    # Several of either are a sweep over all pairs.
    lm_weight: Any = None  # None: 1.5 for CTC, on log10 scores; 1 for LF-MMI, on natural logs
    word_score: Any = 0.0
    beam: int = 100
    device: str = "auto"
    precision: str = "fp32"
    batch_seconds: float | None = None  # None: 20 on a CPU, 200 on a GPU
    workers: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("", self, "precision", DTYPES)
        check_choice("", self, "device", DEVICES)
        check_range("", self, "beam batch_seconds", above=0, below=1e6)
        check_range("", self, "workers", at_least=0)

    def settings(self, default_weight: float) -> list[tuple[float, float]]:
        """Each (LM weight, word score) to decode with."""
        weights = default_weight if self.lm_weight is None else self.lm_weight
        axes = _numbers("lm_weight", weights), _numbers("word_score", self.word_score)
        pairs = list(itertools.islice(itertools.product(*axes), _MOST_SETTINGS + 1))
        require(len(pairs) <= _MOST_SETTINGS, f"A sweep may have {_MOST_SETTINGS} pairs at most.")
        return pairs


class Transcriber:
    def __init__(self, checkpoint: str | os.PathLike[str], config: DecodingConfig) -> None:
        device = pick_device(config.device)
        if not (model := load_pretrained(checkpoint).recogniser):
            raise W2VError(
                f"{checkpoint} is pre-trained only, and has no vocabulary. Make a recogniser of it "
                "first: w2v finetune checkpoint=CHECKPOINT data=TRANSCRIBED_AUDIO"
            )
        self.config, self._upper_case = config, model.vocabulary["upper_case"]
        self.settings = config.settings(1.5 if model.task == "ctc" else 1.0)
        self._search = _search_for(model, config, sweeps=len(self.settings) > 1)
        seconds = _GPU_BATCH_SECONDS if device.type == "cuda" else _CPU_BATCH_SECONDS
        precision = pick_precision(config.precision, capability_of(device))
        self._logits = Featurizer(
            model.to(device), LOGITS, precision, config.batch_seconds or seconds
        )

    def corpus(self, index: CorpusIndex) -> Iterator[tuple[Utterance, list[Transcript]]]:
        """Every utterance, in any order, with a transcript for each of `settings`."""

        def failed(utterance: Utterance, reason: str) -> tuple[Utterance, list[Transcript]]:
            return utterance, [Transcript(utterance.id, problem=reason)] * len(self.settings)

        usable, logits = index.samples != UNUSABLE, self._logits
        yield from (failed(index[row], str(index[row].problem)) for row in np.flatnonzero(~usable))
        sizes = (logits.batch_samples, logits.geometry.receptive_field, self.config.workers)
        with contextlib.closing(read_groups(index, np.flatnonzero(usable), *sizes)) as groups:
            for examples, rejects in groups:
                yield from itertools.starmap(failed, rejects)
                for example, scores in logits(examples):
                    yield example.utterance, self._decode(example, scores)

    def waveform(self, audio: np.ndarray) -> list[Transcript]:
        short = max(0, self._logits.geometry.receptive_field - len(audio))
        example = Example(Utterance("", ""), np.pad(audio, (0, short)))
        return self._decode(*next(self._logits([example])))

    def _decode(self, example: Example, logits: np.ndarray) -> list[Transcript]:
        name, geometry = example.utterance.id, self._logits.geometry
        if not np.isfinite(logits).all():
            return [Transcript(name, problem="not finite: the model's output")] * len(self.settings)

        def word(span: Span) -> Word:
            edges = (geometry.centre(frame - 0.5) for frame in (span.start, span.end))
            start, end = (min(max(0, edge), len(example.audio)) / SAMPLE_RATE for edge in edges)
            return Word(span.text.upper() if self._upper_case else span.text, start, end)

        found = (self._search(logits, *setting) for setting in self.settings)
        return [Transcript(name, list(map(word, spans))) for spans in found]


def transcribe(checkpoint: str | os.PathLike[str], audio: Any, **settings: Any) -> list[Transcript]:
    """One transcript for each utterance of a file, folder or list, or for a 16 kHz waveform.

    The settings are those of `w2v transcribe`, such as `lm=` and `lexicon=`.
    """
    paths = {key: os.fspath(v) for key, v in settings.items() if isinstance(v, os.PathLike)}
    transcriber = Transcriber(checkpoint, from_dict(DecodingConfig, settings | paths))
    require(len(transcriber.settings) == 1, "Give one lm_weight and one word_score.")
    if hasattr(audio, "shape"):
        samples = torch.as_tensor(audio).detach().float().cpu().numpy()
        require(samples.ndim == 1, f"A waveform must have one axis, and this has {samples.ndim}.")
        return transcriber.waveform(samples)
    index = scan(as_paths(audio) or [], transcriber.config)
    found = dict(transcriber.corpus(index))
    return [found[utterance][0] for utterance in index]


def _search_for(model: Recogniser, config: DecodingConfig, sweeps: bool) -> Search:
    lexicon = read_lexicon(config.lexicon) if config.lexicon else {}
    if model.task == "lfmmi":
        return GraphSearch(ChainUnits(**model.vocabulary["units"]), lexicon, config.lm, config.beam)
    tokens = Tokens(**model.vocabulary["tokens"])
    if lexicon or config.lm:
        return BeamSearch(tokens, lexicon, config.lm, config.beam)
    require(not sweeps, "Greedy decoding has nothing to sweep. Give lm= or lexicon=.")
    return lambda logits, *_: tokens.words(logits.argmax(1).tolist())


def _numbers(key: str, value: Any) -> list[float]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    require(
        values and all(isinstance(v, int | float) and abs(v) < 1e6 for v in values),
        f"{key}={value} is impossible: give a number, or several to sweep, as in [1,1.5,2].",
    )
    return [float(v) for v in values]
