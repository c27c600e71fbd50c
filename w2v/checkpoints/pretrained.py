"""A checkpoint's model, whichever toolkit wrote it."""

import logging
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from w2v.models.asr.recogniser import Recogniser
from w2v.models.base import Encoder
from w2v.tasks.base import Task

logger = logging.getLogger(__name__)


@dataclass
class Pretrained:
    model: Encoder
    task: dict[str, Any] = field(default_factory=dict)  # the settings that it was trained with
    heads: dict[str, Tensor] = field(default_factory=dict)  # that task's own weights
    update: int = 0
    recogniser: Recogniser | None = None  # around `model`, after fine-tuning
    head_problem: str | None = None  # why a trained head gives no recogniser

    def give_heads_to(self, task: Task) -> list[str]:
        """Load those that fit, and name them. The task's other heads are announced."""
        vocabulary = self.recogniser.vocabulary if self.recogniser else {}
        taken = task.load_heads(self.heads, self.task, vocabulary)
        if fresh := [head for head in task.heads() if head not in taken]:
            logger.info(
                f"The checkpoint has nothing that fits these heads of task={task.config.name}, so "
                f"their weights are new and random: {', '.join(fresh)}."
            )
        return taken


def flat_weights(task: Task) -> dict[str, Tensor]:
    """The encoder's weights and the heads' side by side, as other toolkits keep them."""
    return {name.removeprefix("model."): weight for name, weight in task.state_dict().items()}


class SkipRandomWeights(TorchFunctionMode):
    """For building a model whose weights will all be loaded. Drawing them takes seconds."""

    _DRAWS = (Tensor.normal_, Tensor.uniform_, nn.init.kaiming_uniform_, nn.init.normal_)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._DRAWS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))
