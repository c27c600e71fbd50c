"""The work of `w2v extract`: a checkpoint's layers for each utterance, as they are stored."""

import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from w2v.checkpoints import CheckpointSource
from w2v.data.batch import Example, LocalBatch
from w2v.data.index import CorpusIndex
from w2v.data.stores.feature_store import Features
from w2v.data.stores.features import audio_digest, weights_digest
from w2v.data.utterance import Reject
from w2v.inference.featurizer import Featurizer, InferenceConfig, apply_precision
from w2v.models.classifier import Classifier
from w2v.models.log_mel import LogMel
from w2v.models.recogniser import Recogniser
from w2v.tasks.asr.recognition import task_of
from w2v.utils.settings import SAMPLE_RATE, as_paths

ALL = "all"  # as `layer`


def load_featurizer(
    checkpoint: CheckpointSource, layer: Any, config: InferenceConfig
) -> Featurizer:
    device = config.pick_device()
    pretrained = checkpoint.load()
    # A classifier's logits are no frames, so only its encoder has features.
    recogniser = None if isinstance(pretrained.recogniser, Classifier) else pretrained.recogniser
    model = (recogniser or pretrained.model).to(device)
    usual = task_of(recogniser).default_layer if isinstance(recogniser, Recogniser) else "c"
    layers = as_paths(layer) or [usual]
    if layer == ALL:
        layers = [name for name in model.layer_names() if name != "codes"]
    return Featurizer(model, layers, apply_precision(model, config.precision), config.batch_seconds)


def describe_layer(checkpoint: str, featurizer: Featurizer, layer: str) -> dict[str, Any]:
    model = featurizer.model.part_with(layer)
    geometry = model.layer_geometry(layer)
    checkpoint = os.path.expanduser(checkpoint)
    return {
        "checkpoint": os.path.abspath(checkpoint) if os.path.exists(checkpoint) else checkpoint,
        "weights": weights_digest(model.weights_for(layer)),
        "layer": layer,
        "frame_shift_seconds": geometry.stride / SAMPLE_RATE,
        "first_frame_centre_seconds": geometry.centre(0) / SAMPLE_RATE,
    }


class Extractor:
    def __init__(
        self, featurizer: Featurizer, config: InferenceConfig, log_mel: bool, pools: bool
    ) -> None:
        self._featurizer = featurizer
        self._config = config
        self._pools = pools
        layers = featurizer.layers if log_mel else []
        self._log_mel = {layer: LogMel(featurizer.model.layer_geometry(layer)) for layer in layers}

    def corpus(
        self, index: CorpusIndex, rows: np.ndarray, layers: Sequence[str]
    ) -> Generator[tuple[int, Features | Reject], None, None]:
        def compute(local: LocalBatch) -> Iterator[tuple[Example, Features | Reject]]:
            digests = {example.utterance: audio_digest(example.audio) for example in local.examples}
            for example, layer, values in self._featurizer.of_layers(local, layers):
                values = self._as_stored(example, layer, values)
                if np.isfinite([values.min(), values.max()]).all():
                    yield example, Features(layer, values, digests[example.utterance])
                else:
                    yield example, Reject(f"features not finite: in {self._config.precision}")

        return self._featurizer.map(compute, index, rows, self._config.workers)

    def _as_stored(self, example: Example, layer: str, values: np.ndarray) -> np.ndarray:
        if log_mel := self._log_mel.get(layer):
            values = np.hstack([values, log_mel.of(torch.from_numpy(example.audio))])
        if self._pools:
            values = values.mean(0, np.float64).astype(np.float32)
        if self._config.precision == "fp16" and layer != "codes":
            values = values.astype(np.float16)
        return values
