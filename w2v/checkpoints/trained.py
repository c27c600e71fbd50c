"""A checkpoint's contents, whichever toolkit wrote it."""

import hashlib
from dataclasses import dataclass
from typing import Any

from w2v.models.base import SpeechModel
from w2v.models.recogniser import Recogniser


@dataclass
class Trained:
    model: SpeechModel  # the encoder
    task: dict[str, Any]  # the settings of the task that it was trained on
    update: int = 0
    recogniser: Recogniser | None = None  # around `model`, after fine-tuning


def weights_digest(model: SpeechModel) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()
