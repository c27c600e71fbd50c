"""A checkpoint's model, whichever toolkit wrote it, and what the readers of all formats share."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from w2v.errors import W2VError, require
from w2v.models import model_config
from w2v.models.base import Encoder
from w2v.models.recogniser import FineTuned, Recogniser
from w2v.registry import MODELS
from w2v.tasks.asr.recognition import FinetuningTask
from w2v.tasks.base import Task, untrained_heads
from w2v.tasks.downstream import DownstreamTask
from w2v.tasks.teacher import Teacher
from w2v.utils.settings import check_types

logger = logging.getLogger(__name__)


@dataclass
class Outline:
    """What is known of a checkpoint without building its model."""

    config: Any  # the encoder's
    vocabulary: dict[str, Any] = field(default_factory=dict)  # a recogniser's
    task: dict[str, Any] = field(default_factory=dict)  # the settings that it was trained with
    has_quantizer: bool = False  # among another toolkit's pre-training heads


@dataclass
class Pretrained:
    model: Encoder
    task: dict[str, Any] = field(default_factory=dict)  # the settings that it was trained with
    heads: dict[str, Tensor] = field(default_factory=dict)  # that task's own weights
    update: int = 0
    recogniser: FineTuned | None = None  # around `model`, after fine-tuning
    head_problem: str | None = None  # why a trained head gives no recogniser
    task_problem: str | None = None  # why `task` cannot go on as it was
    random_weights: list[str] = field(default_factory=list)  # the file lacks them; training only
    is_foreign: bool = True  # another toolkit wrote it

    def give_heads_to(self, task: Task) -> list[str]:
        """Load the heads that fit the task, and return their names. The log names the others."""
        if self.task_problem and task.config.name == self.task["name"]:
            raise W2VError(self.task_problem)
        vocabulary = self.recogniser.vocabulary if self.recogniser else {}
        teachers = {name: part for name, part in task.named_children() if isinstance(part, Teacher)}
        for teacher in teachers.values():
            teacher.start_from(task.model)
        taken = task.load_heads(self.heads, self.task, vocabulary)
        if teachers.keys() - taken:
            logger.info("The checkpoint has no teacher, so that starts as a copy of its encoder.")
        writes_words = isinstance(self.recogniser, Recogniser) and isinstance(task, FinetuningTask)
        if self.random_weights:
            lacking = ", ".join(self.random_weights)
            logger.info(f"The checkpoint has no {lacking}, so that is new and random.")
        if self.recogniser and not isinstance(task, DownstreamTask):
            logger.info("The checkpoint's recognition head is dropped. Fine-tune again afterwards.")
        elif self.recogniser and not taken and not writes_words:
            logger.info(f"The checkpoint's head, of task={self.task['name']}, is dropped.")
        elif self.recogniser and not taken:
            logger.warning(
                "The checkpoint is a recogniser, but its head and tokens are dropped, so this run "
                "starts without knowing any words. To keep them, leave out task=, head=, tokens=, "
                "features= and the head's settings."
            )
        if fresh := untrained_heads(task, [*taken, *teachers]):
            has_others = {name.partition(".")[0] for name in self.heads} >= set(fresh)
            cause = "weights of other sizes or labels" if has_others else "no weights"
            logger.info(
                f"The head ({', '.join(fresh)}) is new and random: the checkpoint has {cause} "
                "for it."
            )
        return taken


class Reader(Protocol):
    """A checkpoint of one format, parsed. Its tensors are mapped, and read only when used."""

    outline: Outline
    files: list[Path]
    weights: dict[str, Tensor]

    def load(self) -> Pretrained:
        """Build the model, which takes the tensors of `weights` over. Call it only once."""


def flat_weights(task: Task) -> dict[str, Tensor]:
    """The encoder's weights and the heads' side by side, as other toolkits keep them."""
    return {name.removeprefix("model."): weight for name, weight in task.state_dict().items()}


@contextlib.contextmanager
def settings_in(path: Path, their_keys: Mapping[str, str] | None = None) -> Iterator[None]:
    """Make a refusal of settings name their file, and call them what that file calls them."""
    try:
        yield
    except W2VError as error:
        keys = their_keys or {}
        problem = re.sub(r"model\.(\w+)", lambda key: keys.get(key[1], key[0]), str(error))
        raise W2VError(f"{path} describes a model that w2v cannot build: {problem}") from error


def stored_config(settings: Mapping[str, Any]) -> Any:
    """An encoder's config from a file's values, which may be of any type."""
    registration = MODELS.find(settings["name"])
    if registration.is_built_in:
        check_types(registration.config, settings, "model")
    return model_config(settings)


def check_tensors(stored: Any, path: Path) -> dict[str, Tensor]:
    """The named tensors among a file's weights."""
    require(isinstance(stored, dict), f"{path} holds no weights by name. Use another copy of it.")
    tensors = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        is_dense = tensor.layout == torch.strided and not tensor.is_meta
        # With strides of zero, a few bytes can claim any size.
        require(
            is_dense and tensor.nbytes <= tensor.untyped_storage().nbytes(),
            f"{path} is damaged: it does not hold the values of {name!r}. Use another copy of it.",
        )
    return tensors


def assign(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Make these tensors the module's weights. Only a tensor of another dtype is copied."""
    placeholders = module.state_dict()
    converted = {
        name: weight.to(placeholders.get(name, weight).dtype).contiguous()
        for name, weight in weights.items()
    }
    module.load_state_dict(converted, assign=True)
