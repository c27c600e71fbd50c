"""Whether stored features came from this encoder."""

import hashlib
from collections.abc import Callable, Iterable

import numpy as np
from torch import nn

from w2v.data.audio.read import read_or_reject
from w2v.data.batch import Example
from w2v.data.utterance import Reject, Utterance

_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}  # of the features' norm
_SAMPLES_TRIED = 5


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def reproduces(
    compute: Callable[[Example], np.ndarray],
    stored: Iterable[tuple[Utterance, np.ndarray | None]],
    precision: str,
) -> bool:
    """Whether `compute` gives one of the first few stored arrays again, to their precision.

    For version 1 folders, whose digest covered heads that are no part of an encoder.
    """
    tried = 0
    for utterance, features in stored:
        audio = read_or_reject(utterance)
        if features is None or isinstance(audio, Reject):
            continue
        ours = compute(Example(utterance, audio)).astype(np.float64)
        theirs = features[:, : ours.shape[1]].astype(np.float64)  # without any appended log-mel
        limit = _TOLERANCES[precision] * np.linalg.norm(theirs)
        if ours.shape == theirs.shape and np.linalg.norm(ours - theirs) <= limit:
            return True
        tried += 1
        if tried == _SAMPLES_TRIED:
            break
    return False
