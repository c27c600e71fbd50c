"""HuBERT (Hsu et al., 2021): predict the k-means unit of each hidden frame."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v.data.batch import Batch, Example
from w2v.data.stores.units import Units
from w2v.data.utterance import Reject, Utterance
from w2v.errors import W2VError
from w2v.models.base import Encoder, Features
from w2v.tasks.prediction import PredictionConfig, PredictionTask
from w2v.utils.settings import check_range, setting

_MADE_UP_CLUSTERS = 100  # without units=, the task can still be checked, but not trained


@dataclass
class HubertTaskConfig(PredictionConfig):
    """The head is the base model's. fairseq's mask_prob=0.8 hides this share of a lone row."""

    name: str = "hubert"
    mask_share: float = 0.57
    units: str | None = setting(
        None, "a folder from w2v units; units= is short for it", role="input", alias="units"
    )
    final_dim: int = setting(256, "width at which predictions meet the units' embeddings")
    temperature: float = setting(0.1, "divides the cosine scores")
    feature_penalty: float = setting(10.0, "weight of the mean square of a waveform front end")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("task", self, "final_dim", at_least=1, below=2**14 + 1)
        check_range("task", self, "temperature", above=0)
        check_range("task", self, "feature_penalty", at_least=0)


class HubertTask(PredictionTask):
    config: HubertTaskConfig
    units_identity: Tensor  # in the checkpoint, so that a head never meets other units

    def __init__(self, config: HubertTaskConfig, model: Encoder) -> None:
        units = Units(config.units) if config.units else None
        super().__init__(config, model, units.clusters if units else _MADE_UP_CLUSTERS)
        self.units = units
        self.projection = nn.Linear(model.layer_widths()["c"], config.final_dim)
        self.embeddings = nn.Parameter(torch.rand(self.labels, config.final_dim))
        self.register_buffer("units_identity", torch.tensor(units.identity if units else 0))
        self.register_load_state_dict_pre_hook(HubertTask._refuse_other_units)

    def check_corpus(self, sample: Iterable[tuple[Utterance, int]]) -> None:
        if not self.units:
            raise W2VError(
                "task=hubert learns from labels. Make them with `w2v units data=AUDIO out=FOLDER`, "
                "and give units=FOLDER. task=best_rq needs none."
            )
        self.units.check_corpus(sample)

    def prepare(
        self, utterance: Utterance, audio: np.ndarray, rng: np.random.Generator
    ) -> Example | Reject:
        geometry = self.model.geometry
        centres = geometry.centre(0) + geometry.stride * np.arange(geometry.frames(len(audio)))
        labels: np.ndarray | Reject
        if self.units and utterance.path:
            labels = self.units.at(utterance, audio, centres)
        else:
            labels = rng.integers(self.labels, size=len(centres))
        if isinstance(labels, Reject):
            return labels
        example = super().prepare(utterance, audio, rng)
        assert isinstance(example, Example)
        example.extras["labels"] = labels
        return example

    def targets(self, batch: Batch, frames: int) -> Tensor:
        return batch.extra("labels", frames)[..., None]

    def logits(self, c: Tensor) -> Tensor:
        predictions = F.normalize(self.projection(c).float(), dim=2)
        cosines = predictions @ F.normalize(self.embeddings, dim=1).T
        return (cosines.float() / self.config.temperature)[:, :, None]

    def penalty(self, features: Features) -> Tensor | float:
        return self.feature_penalty(features, self.config.feature_penalty)

    def load_heads(
        self, heads: Mapping[str, Tensor], settings: Mapping[str, Any], vocabulary: dict[str, Any]
    ) -> list[str]:
        """A head fits only its own units: unit 7 of another codebook is another sound."""
        if heads.get("units_identity") != self.units_identity:
            return []
        loaded = super().load_heads(heads, settings, vocabulary)
        return [name for name in loaded if name != "units_identity"]

    def _refuse_other_units(self, weights: Mapping[str, Tensor], prefix: str, *_: object) -> None:
        stored = weights.get(f"{prefix}units_identity", self.units_identity)
        if stored.cpu() != self.units_identity.cpu():
            raise W2VError(
                f"This run began with other units than those in {self.config.units}. To resume it, "
                "give the units= in its config.yaml. For these, give a new run_dir= and init_from= "
                "this one."
            )
