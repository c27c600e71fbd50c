"""Whether stored features came from this encoder, and from this audio."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping

import numpy as np
from torch import Tensor

from w2v.data.audio.read import read_or_reject
from w2v.data.batch import Example
from w2v.data.utterance import Reject, Utterance
from w2v.data.workers import WorkerPool, available_cores
from w2v.utils.heartbeat import heartbeat
from w2v.utils.log import bar

_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}  # of the features' norm
_SAMPLES_TRIED = 5
_READ_TIMEOUT = 60.0


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in weights.values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def audio_digest(audio: np.ndarray) -> str:
    """Of the samples that the encoder is given, so it is the same wherever the file lies."""
    return hashlib.blake2b(np.ascontiguousarray(audio).data, digest_size=12).hexdigest()


def audio_digests(
    utterances: list[Utterance],
) -> Generator[tuple[Utterance, str | None], None, None]:
    """In order, with None for audio that cannot be read."""
    if not utterances:
        return
    with (
        WorkerPool(_read_digest, min(8, available_cores()), _READ_TIMEOUT) as pool,
        bar("comparing audio", "file", len(utterances)) as progress,
    ):
        for utterance, digest in pool.map(utterances):
            heartbeat()
            progress.update()
            yield utterance, digest if isinstance(digest, str) else None


def _read_digest(utterance: Utterance) -> str | Reject:
    audio = read_or_reject(utterance)
    return audio if isinstance(audio, Reject) else audio_digest(audio)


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
        heartbeat()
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
