"""From audio to words with their times, through a fine-tuned checkpoint."""

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch

from w2v.checkpoints.loading import load_pretrained
from w2v.data.batch import Example
from w2v.data.batcher import LocalBatch
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.scan import scan
from w2v.data.source import SourceConfig
from w2v.data.utterance import Utterance
from w2v.decoding.beam_search import UNKNOWN_SCORE, BeamSearch
from w2v.decoding.language_model import without_sentences
from w2v.errors import W2VError, require
from w2v.inference.featurizer import Featurizer
from w2v.inference.lm_tuning import tuned
from w2v.inference.long_logits import LongLogits
from w2v.models.asr.recogniser import LOGITS, Recogniser
from w2v.models.base import Encoder, evaluating
from w2v.ops.backend import tuned_for
from w2v.tasks.asr.finetuning import Search, SearchOptions, task_of
from w2v.text.normalise import Normaliser
from w2v.text.tokens import Span
from w2v.utils.devices import DEVICES, DTYPES, autocast, capability_of, pick_device, pick_precision
from w2v.utils.log import muted
from w2v.utils.places import file_stamp
from w2v.utils.settings import (
    MOST_WORKERS,
    SAMPLE_RATE,
    CommandConfig,
    as_paths,
    check_choice,
    check_limit,
    check_range,
    setting,
)

_CPU_BATCH_SECONDS = 20.0  # more would leave its cache
_GPU_BATCH_SECONDS = 200.0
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
class DecodingConfig(CommandConfig, SourceConfig):
    lexicon: str | None = setting(None, "the words to search for; null: the language model's")
    lm: str | None = setting(
        None, "plain text or an ARPA file; for CTC also a KenLM binary", common=True
    )
    lm_weight: Any = setting(None, "null: tuned on the run's validation set; [a,b] sweeps")
    word_score: Any = setting(
        None, "added for each word; null: tuned with lm_weight, or 0; [a,b] sweeps"
    )
    unknown_score: float | None = setting(
        UNKNOWN_SCORE, "CTC: log10 probability of a word outside lm; null: none is allowed"
    )
    prior_weight: float | None = setting(
        None, "CTC with lm: divide by the tokens' priors to this power; null: as suits the recipe"
    )
    beam: int | None = setting(None, "hypotheses kept a frame; null: as suits the recipe")
    device: str = setting("auto", "auto, cpu or cuda")
    precision: str = setting("fp32", "fp32, bf16 or fp16")
    batch_seconds: float | None = setting(
        None, "audio in one forward pass; null: 20 on a CPU, 200 on a GPU"
    )
    workers: int = setting(2, "processes that read audio")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("", self, "precision", DTYPES)
        check_choice("", self, "device", DEVICES)
        check_range("", self, "beam batch_seconds", above=0, below=1e6)
        check_range("", self, "unknown_score", above=-1e3, below=1e3)
        check_range("", self, "workers", at_least=0)
        check_range("", self, "prior_weight", at_least=0, below=2)
        check_limit("", self, "workers", MOST_WORKERS)

    def settings(
        self, default_weight: float, default_score: float = 0.0
    ) -> list[tuple[float, float]]:
        """Each (LM weight, word score) to decode with."""
        weights = default_weight if self.lm_weight is None else self.lm_weight
        scores = default_score if self.word_score is None else self.word_score
        axes = _numbers("lm_weight", weights), _numbers("word_score", scores)
        pairs = list(itertools.islice(itertools.product(*axes), _MOST_SETTINGS + 1))
        require(len(pairs) <= _MOST_SETTINGS, f"A sweep may have {_MOST_SETTINGS} pairs at most.")
        return pairs


class Transcriber:
    def __init__(self, model: Recogniser, config: DecodingConfig, device: torch.device) -> None:
        task = task_of(model)
        self.config = config
        self.model = model
        defaults = task.search_defaults(model)
        self.settings = config.settings(defaults.lm_weight)
        self.normalise = Normaliser.of(model.vocabulary)
        self._upper_case = model.vocabulary.get("upper_case", False)
        options = SearchOptions(
            config.lexicon,
            config.lm,
            config.beam or defaults.beam,
            len(self.settings) > 1,
            config.encoding,
            config.unknown_score,
            _prior_offsets(model, config, defaults.prior_weight),
        )
        self._search = task.decoder(model.vocabulary, options)
        if config.lm and config.lm_weight is None and model.validation:
            start = self.settings[0]
            axes = task.lm_weights, task.word_scores if config.word_score is None else start[1:]
            files = [file_stamp(os.path.expanduser(f)) for f in (config.lm, config.lexicon) if f]
            identity = options, files, version("w2v")
            searches = functools.partial(self._tuning_searches, options, model.validation.texts)
            best = tuned(searches, model.validation, self.normalise, axes, start, identity)
            self.settings = config.settings(*best)
        seconds = _GPU_BATCH_SECONDS if device.type == "cuda" else _CPU_BATCH_SECONDS
        precision = pick_precision(config.precision, capability_of(device))
        self._logits = Featurizer(model, LOGITS, precision, config.batch_seconds or seconds)

    def corpus(
        self, index: CorpusIndex, rows: np.ndarray | None = None
    ) -> Iterator[tuple[Utterance, list[Transcript]]]:
        """Every utterance, or these rows, in any order, with a transcript for each setting."""

        def failed(utterance: Utterance, reason: str) -> tuple[Utterance, list[Transcript]]:
            return utterance, [Transcript(utterance.id, problem=reason)] * len(self.settings)

        rows = np.arange(len(index)) if rows is None else rows
        usable = index.samples[rows] != UNUSABLE
        yield from (failed(index[row], str(index[row].problem)) for row in rows[~usable])
        batches = self._logits.read(index, rows[usable], self.config.workers)
        with contextlib.closing(batches):
            for local in batches:
                yield from itertools.starmap(failed, local.rejects)
                for example, logits in self._logits_of(local):
                    yield example.utterance, self._decode(example, logits)

    def waveform(self, audio: np.ndarray) -> list[Transcript]:
        example = self._logits.prepare(Utterance("", ""), audio)
        local = LocalBatch(self._logits.batcher([example]))
        return self._decode(*next(self._logits_of(local)))

    def _tuning_searches(self, options: SearchOptions, texts: list[str]) -> tuple[Search, Search]:
        """With a language model that has not seen `texts`, or it would weigh too much; and none."""
        assert options.lm
        decoder = functools.partial(task_of(self.model).decoder, self.model.vocabulary)
        search = self._search
        with without_sentences(options.lm, options.encoding, self.normalise, texts) as lm, muted():
            search = search if lm == options.lm else decoder(options._replace(lm=lm))
            plain = decoder(SearchOptions())
        return search.narrowed() if isinstance(search, BeamSearch) else search, plain

    def _logits_of(self, local: LocalBatch) -> Iterator[tuple[Example, Any]]:
        """An array for each example, or `LongLogits` where that would be too large."""
        featurizer = self._logits
        long = [e for e in local.examples if LongLogits.suit(self.model, len(e.audio))]
        if long:
            rest = [e for e in local.examples if not any(e is other for other in long)]
            local = LocalBatch(featurizer.batcher(rest))
        yield from featurizer(local)
        for example in long:
            audio = torch.from_numpy(example.audio).to(featurizer.device)
            with autocast(featurizer.device, featurizer.precision):
                logits = LongLogits.of(self.model, audio)
            yield example, logits

    def _decode(self, example: Example, logits: Any) -> list[Transcript]:
        name = example.utterance.id
        geometry = self._logits.geometry
        is_long = isinstance(logits, LongLogits)
        if not (logits.is_finite() if is_long else np.isfinite(logits).all()):
            return [Transcript(name, problem="not finite: the model's output")] * len(self.settings)

        def word(span: Span) -> Word:
            edges = (geometry.centre(frame - 0.5) for frame in (span.start, span.end))
            start, end = (min(max(0, edge), len(example.audio)) / SAMPLE_RATE for edge in edges)
            text = self.normalise.upper(span.text) if self._upper_case else span.text
            return Word(text, start, end)

        found = (self._search(logits, *setting) for setting in self.settings)
        return [Transcript(name, list(map(word, spans))) for spans in found]


def _prior_offsets(model: Recogniser, config: DecodingConfig, default: float) -> np.ndarray | float:
    """Without them the blank is so likely that a search drops letters to reach a commoner word."""
    if not (config.lm and model.validation):
        require(
            not config.prior_weight,
            "prior_weight needs lm=, and a recogniser that w2v fine-tuned with a validation set, "
            "which gives the priors. Leave it out.",
        )
        return 0.0
    weight = default if config.prior_weight is None else config.prior_weight
    return -weight * model.validation.log_prior().numpy()


@contextlib.contextmanager
def open_transcriber(
    source: str | os.PathLike[str] | Encoder, config: DecodingConfig
) -> Iterator[Transcriber]:
    """A model that the caller gives stays on its device unless `device` is set, and as it was."""
    given = source if isinstance(source, Encoder) else None
    stays = given is not None and config.device == "auto"
    device = given.device if given is not None and stays else pick_device(config.device)
    model = source if isinstance(source, Encoder) else _load(source)
    if not isinstance(model, Recogniser):
        raise W2VError(
            f"{source if given is None else 'The model'} is pre-trained only, and has no "
            "vocabulary. Make a recogniser of it first: w2v finetune checkpoint=CHECKPOINT "
            "data=TRANSCRIBED_AUDIO"
        )
    if model.device != device:
        model = (model if given is None else copy.deepcopy(model)).to(device)
    with tuned_for(device), evaluating(model):
        yield Transcriber(model, config, device)


def transcribe_audio(
    source: str | os.PathLike[str] | Encoder, audio: Any, config: DecodingConfig
) -> list[Transcript]:
    with open_transcriber(source, config) as transcriber:
        require(len(transcriber.settings) == 1, "Give one lm_weight and one word_score.")
        waveforms = audio if isinstance(audio, list | tuple) else [audio]
        if waveforms and all(hasattr(waveform, "shape") for waveform in waveforms):
            return [transcriber.waveform(_samples(waveform))[0] for waveform in waveforms]
        index = scan(as_paths(audio) or [], config)
        found = dict(transcriber.corpus(index))
    return [found[utterance][0] for utterance in index]


def _samples(waveform: Any) -> np.ndarray:
    samples = torch.as_tensor(waveform).detach().float().cpu().numpy()
    require(samples.ndim == 1, f"A waveform must have one axis, not {samples.ndim}.")
    return samples


def _load(checkpoint: str | os.PathLike[str]) -> Encoder:
    pretrained = load_pretrained(checkpoint)
    require(not pretrained.head_problem, str(pretrained.head_problem))
    return pretrained.recogniser or pretrained.model


def _numbers(key: str, value: Any) -> list[float]:
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    require(
        values and all(isinstance(v, int | float) and abs(v) < 1e6 for v in values),
        f"{key}={value} is impossible: give a number, or several to sweep, as in [1,1.5,2].",
    )
    return [float(v) for v in values]
