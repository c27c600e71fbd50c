"""A checkpoint's contents, whichever toolkit wrote it."""

import hashlib
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from w2v.models.asr.recogniser import Recogniser
from w2v.models.base import Encoder


@dataclass
class Pretrained:
    model: Encoder  # the encoder
    task: dict[str, Any]  # the settings of the task that it was trained on
    update: int = 0
    recogniser: Recogniser | None = None  # around `model`, after fine-tuning


class SkipRandomWeights(TorchFunctionMode):
    """For building a model whose weights will all be loaded. Drawing them takes seconds."""

    _DRAWS = (Tensor.normal_, Tensor.uniform_, nn.init.kaiming_uniform_, nn.init.normal_)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._DRAWS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def weights_digest(model: Encoder) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()
