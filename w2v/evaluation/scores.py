"""Scoring an encoder's layers without fine-tuning it, beside log-mel and random weights."""

import contextlib
import logging
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.data.batch import Example, LocalBatch
from w2v.data.scan import scan
from w2v.data.selection import commonest_reason
from w2v.data.sources import open_source
from w2v.data.utterance import Reject
from w2v.errors import require
from w2v.evaluation.abx import abx_errors, count_cells
from w2v.evaluation.ctc_probe import PROBE_STRIDE, moments, probe_cer
from w2v.evaluation.sample import EvaluationConfig, Features, Sample, cut
from w2v.inference.extract import ALL
from w2v.inference.featurizer import Featurizer, InferenceConfig, apply_precision
from w2v.inference.kmeans import Codebook, standardised
from w2v.inference.units import phone_measures
from w2v.models.base import Encoder, evaluating
from w2v.models.geometry import Geometry
from w2v.models.log_mel import EVERY_10_MS, LogMelConfig, LogMelModel
from w2v.ops.rank import rank_me
from w2v.utils.files import write_error
from w2v.utils.log import bar, counted
from w2v.utils.process import heartbeat
from w2v.utils.settings import SAMPLE_RATE, as_paths

logger = logging.getLogger(__name__)

Scores = dict[str, float]


class Score(NamedTuple):
    title: str
    lower_is_better: bool
    digits: int
    evidence: str  # what it is measured on
    enough: int  # of those, to be trusted


# The first of these that beats the baselines names the best layer.
SCORES = {
    "cer": Score("probe CER", True, 1, "transcribed character", 4000),
    "abx_across": Score("ABX across", True, 1, "cell", 2000),
    "abx_within": Score("ABX within", True, 1, "cell", 2000),
    "word_map": Score("word MAP", False, 1, "repeated word", 500),
    "pnmi": Score("PNMI", False, 3, "triphone", 2000),
    "rank": Score("rank", False, 1, "second", 120),
}
BASELINES = ("random weights", "log-mel")
_LEAST_LEAD = 0.02  # of a baseline's score, which is about what another seed changes
_FITTED_FRAMES = 12_800  # for the rank, and for k-means
_CLUSTERS = 100  # as in HuBERT's first round
_FOLDS = 2
_SIMILARITIES_AT_ONCE = 1 << 22  # bounds the memory


def best_layer(layers: dict[str, Scores], name: str) -> str:
    sign = 1 if SCORES[name].lower_is_better else -1
    return min(layers, key=lambda layer: np.nan_to_num(sign * layers[layer][name], nan=np.inf))


def beats(score: float, baselines: Iterable[float], lower_is_better: bool) -> bool:
    """Whether it has a clear lead over each of them."""
    sign = -1 if lower_is_better else 1
    return all(sign * (score - baseline) > _LEAST_LEAD * baseline for baseline in baselines)


class LabelledSet:
    """A corpus that is opened and checked once, and can then score any number of encoders."""

    def __init__(self, config: EvaluationConfig, inference: InferenceConfig | None = None) -> None:
        self.config = config
        self.sources = [open_source(name, config) for name in config.data]
        self.index = scan(self.sources)
        self._inference = inference or InferenceConfig()
        self._sample = sample = Sample(config, self.index)
        self._baselines: dict[str, Scores] = {}

        # The probe is tested on other speakers than it was fitted on, if there are any.
        speakers = sorted({sample.speakers[row] for row in sample.texts})
        by_speaker = len(speakers) > 1 and all(speakers)
        self._folds = {
            row: (speakers.index(sample.speakers[row]) if by_speaker else number) % _FOLDS
            for number, row in enumerate(sample.texts)
        }
        amounts = {"rank": round(3600 * self.index.hours(sample.rows)) or 1}
        if any(utterance.text for utterance in sample.utterances.values()):
            amounts["cer"] = sum(map(len, sample.texts.values())) * (len(sample.texts) > 1)
        if config.words:
            tokens = Counter(word for word, _ in sample.words)
            amounts["word_map"] = sum(count for count in tokens.values() if count > 1)
        if config.phones:
            amounts |= count_cells(triphone for triphone, _ in sample.triphones)
            amounts["pnmi"] = len(sample.triphones)
        self.amounts = {name: amounts[name] for name in SCORES if name in amounts}
        self.names = [name for name, amount in self.amounts.items() if amount]
        self.cautions = [
            f"The set is too small {'to trust' if amount else 'for'} {score.title}: it has "
            f"{counted(amount, score.evidence)}, and should have {score.enough}."
            for name, amount in self.amounts.items()
            if amount < (score := SCORES[name]).enough
        ]
        if "cer" in self.names and not by_speaker:
            self.cautions.append(
                "The probe is tested on speakers that it may have been fitted on, which flatters "
                "its CER. Give a list with a speaker column, and two or more speakers."
            )

    def layers(self, model: Encoder) -> list[str]:
        every_layer = [name for name in model.layer_names() if name != "codes"]
        wanted = every_layer if self.config.layer == ALL else as_paths(self.config.layer) or []
        require("codes" not in wanted, "Codes are names, not quantities. Score layer=q instead.")
        return model.check_layers(wanted)

    def score(self, model: Encoder) -> dict[str, Scores]:
        """By layer. The model's mode and torch's generators are left as they were."""
        return self._score(model, self.layers(model), self._inference.precision)

    def baselines(self, model: Encoder) -> dict[str, Scores]:
        """Computed once. Random weights get each score from whichever of their layers is best."""
        if not self._baselines:
            layers = self.score(random_twin(model))
            best = {name: layers[best_layer(layers, name)][name] for name in self.names}
            log_mel = self._score(LogMelModel(LogMelConfig()).to(model.device), ["c"], "fp32")["c"]
            self._baselines = dict(zip(BASELINES, (best, log_mel), strict=True))
        return self._baselines

    def _score(self, model: Encoder, layers: list[str], precision: str) -> dict[str, Scores]:
        """One pass gives all the layers. They wait in files, so that memory holds only one."""
        scores = {}
        with contextlib.ExitStack() as stack, evaluating(model):
            files = {layer: stack.enter_context(tempfile.TemporaryFile()) for layer in layers}
            rows = self._encode(model, files, apply_precision(model, precision))
            progress = stack.enter_context(bar("scoring", "layer", len(layers)))
            for layer, file in files.items():
                file.seek(0)
                geometry = model.layer_geometry(layer)
                geometry = geometry.then(_pooled(geometry), _pooled(geometry))
                features = {
                    row: torch.as_tensor(np.load(file), device=model.device) for row in rows[layer]
                }
                with _seeded():
                    scores[layer] = self._score_layer(dict(sorted(features.items())), geometry)
                features.clear()
                progress.update()
        return scores

    def _encode(
        self, model: Encoder, files: Mapping[str, IO[bytes]], precision: str
    ) -> dict[str, list[int]]:
        """Write each layer to its file, and return the rows that each file holds, in order."""
        config = self._inference
        featurizer = Featurizer(model, list(files), precision, config.batch_seconds)

        def compute(local: LocalBatch) -> Iterator[tuple[Example, tuple[str, np.ndarray]]]:
            for example, layer, x in featurizer.of_layers(local, featurizer.layers):
                if (factor := _pooled(model.layer_geometry(layer))) > 1:
                    x = np.add.reduceat(x, range(0, len(x), factor)) / factor
                yield example, (layer, x)

        written = defaultdict(list)
        rejects = []
        with bar("encoding", "file", len(self._sample.rows)) as progress:
            for row, result in featurizer.map(
                compute, self.index, self._sample.rows, config.workers
            ):
                if isinstance(result, Reject):
                    rejects.append((self.index[row].where, result.reason))
                    continue
                layer, x = result
                try:
                    np.save(files[layer], x)
                except OSError as error:
                    raise write_error(Path(tempfile.gettempdir()), error) from error
                written[layer].append(row)
                progress.update(layer == featurizer.layer)
        if rejects:
            why = commonest_reason(rejects)
            require(written, f"No audio could be read. {why}")
            logger.warning(f"The scores leave out {counted(len(rejects), 'utterance')}. {why}")
        return written

    def _score_layer(self, features: Features, geometry: Geometry) -> Scores:
        if not all(x.isfinite().all() for x in features.values()):
            return dict.fromkeys(self.names, math.nan)
        share = _FITTED_FRAMES / sum(map(len, features.values()))
        drawn = {row: torch.rand(len(x)) < share for row, x in features.items()}
        scores = {"rank": rank_me(torch.cat([x[drawn[row]] for row, x in features.items()]))}
        if "pnmi" in self.names:
            scores["pnmi"] = self._pnmi(features, drawn, geometry)
            scores |= abx_errors(cut(self._sample.triphones, features, geometry.stride))
        if "word_map" in self.names:
            scores["word_map"] = word_map(cut(self._sample.words, features, geometry.stride))
        if "cer" in self.names:
            scores["cer"] = self._cer(features, geometry)
        return {name: scores[name] for name in self.names}

    def _pnmi(self, features: Features, drawn: dict[int, Tensor], geometry: Geometry) -> float:
        """Of units that are made as `w2v units` makes them."""
        frames = torch.cat([standardised(x)[drawn[row]] for row, x in features.items()])
        codebook = Codebook.fit(frames, _CLUSTERS, "utterance", seed=0)
        heartbeat()
        counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(_CLUSTERS))
        for row, x in features.items():
            times = (geometry.centre(0) + geometry.stride * np.arange(len(x))) / SAMPLE_RATE
            phones = self._sample.phones.labels_at(self._sample.utterances[row], times)
            for phone, unit in zip(phones, codebook.label(x.cpu().numpy(), x.device), strict=True):
                if phone is not None:
                    counts[phone][unit] += 1
        return phone_measures(np.array(list(counts.values())))["PNMI"] if counts else math.nan

    def _cer(self, features: Features, geometry: Geometry) -> float:
        """A layer's probe learns alone, so that its CER does not depend on the other layers."""
        rows = [row for row in self._sample.texts if row in features]
        if not rows:
            return math.nan
        skip = max(1, PROBE_STRIDE // geometry.stride)
        spoken = [features[row][None, ::skip] for row in rows]
        mean, deviation = moments(spoken)
        texts = [self._sample.texts[row] for row in rows]
        sample = [((x - mean) / deviation, text) for x, text in zip(spoken, texts, strict=True)]
        return probe_cer(sample, [self._folds[row] for row in rows])


def random_twin(model: Encoder) -> Encoder:
    """The same architecture, always with the same untrained weights."""
    with _seeded():
        return type(model)(model.config).to(model.device).eval()


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _pooled(geometry: Geometry) -> int:
    """How many frames are averaged into one. A waveform's first layers have thousands a second."""
    return max(1, EVERY_10_MS.stride // geometry.stride)


def word_map(words: list[tuple[str, Tensor]]) -> float:
    """Mean average precision in per cent, when each word [T, C] looks for its other tokens.

    As in the speech-map package, hits count down to the number that the commonest word can have.
    """
    counts = Counter(word for word, _ in words)
    repeated = [(word, frames) for word, frames in words if counts[word] > 1]
    if not repeated:
        return math.nan
    vectors = F.normalize(torch.stack([frames.mean(0) for _, frames in repeated]), dim=1)
    numbers = np.unique([word for word, _ in repeated], return_inverse=True)[1]
    types = torch.from_numpy(numbers).to(vectors.device)
    others = types.bincount()[types] - 1
    ranks = torch.arange(1, int(others.max()) + 1, device=vectors.device)
    total = 0.0
    every_word = torch.arange(len(types), device=vectors.device)
    for queries in every_word.split(1 + _SIMILARITIES_AT_ONCE // len(types)):
        similarities = (vectors[queries] @ vectors.T).scatter_(1, queries[:, None], -torch.inf)
        hits = types[similarities.topk(len(ranks)).indices] == types[queries, None]
        total += float(((hits * hits.cumsum(1) / ranks).sum(1) / others[queries]).sum())
    return 100 * total / len(types)
