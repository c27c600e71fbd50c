"""The frames that are clustered: MFCCs, a checkpoint's layer, or stored features."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from w2v.data.batch import Example
from w2v.data.index import CorpusIndex
from w2v.data.stores.readers import ExtractedFeatures
from w2v.data.utterance import Reject, Utterance
from w2v.errors import require
from w2v.inference.extract import ALL, describe_layer, load_featurizer
from w2v.inference.featurizer import Featurizer
from w2v.inference.units.config import UnitsConfig
from w2v.models.mfcc import Mfcc

MFCC = "MFCC"
_DESCRIBED = ("checkpoint", "weights", "layer", "frame_shift_seconds", "first_frame_centre_seconds")


class FrameSource:
    def __init__(self, config: UnitsConfig, checkpoint: str | None, layer: str | None) -> None:
        self._workers = config.workers
        self._stored = ExtractedFeatures(config.features) if config.features else None
        if checkpoint and not self._stored:
            require(layer != ALL, "Units are of one layer. `w2v probe layer=all` compares them.")
            options = (config.device, config.precision, config.batch_seconds)
            self._featurizer = load_featurizer(checkpoint, layer, *options)
            about = describe_layer(checkpoint, self._featurizer, self._featurizer.layer)
        else:
            self._featurizer = Featurizer(Mfcc(), "c", batch_seconds=config.batch_seconds)
            about = describe_layer("", self._featurizer, "c") | {"weights": None, "layer": MFCC}
        about = self._stored.description if self._stored else about
        require(about["layer"] != "codes", "layer=codes is discrete already. Use layer=q.")
        self.description: dict[str, Any] = {key: about[key] for key in _DESCRIBED}
        self.device = self._featurizer.device

    def read(
        self, index: CorpusIndex, rows: np.ndarray, audio_only: bool = False
    ) -> Iterator[tuple[Utterance, Reject | tuple[np.ndarray, np.ndarray]]]:
        """In any order, each row's audio and [frames, width] features; or why it has none."""
        with contextlib.closing(self._featurizer.read(index, rows, self._workers)) as batches:
            for local in batches:
                yield from ((utterance, Reject(reason)) for utterance, reason in local.rejects)
                if audio_only:
                    yield from ((e.utterance, (e.audio, np.empty(0))) for e in local.examples)
                elif self._stored:
                    yield from (_checked(e, self._look_up(e)) for e in local.examples)
                else:
                    yield from (_checked(*pair) for pair in self._featurizer(local))

    def _look_up(self, example: Example) -> np.ndarray | None:
        assert self._stored
        found = self._stored.read(example.utterance, example.audio)
        appended = self._stored.description["log_mel_bins"]
        return None if found is None else found[:, : found.shape[1] - appended]


def _checked(
    example: Example, features: np.ndarray | None
) -> tuple[Utterance, Reject | tuple[np.ndarray, np.ndarray]]:
    if features is None:
        return example.utterance, Reject("no features: features= has none of this audio")
    if not np.isfinite(features).all():
        return example.utterance, Reject("features not finite: try precision=fp32")
    return example.utterance, (example.audio, features)
