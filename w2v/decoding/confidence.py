"""How sure a recogniser is of each word."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from rapidfuzz.distance import Levenshtein

from w2v.decoding.search import Decoded
from w2v.text.normalise import Normaliser, unspaced_parts
from w2v.text.tokens import Span

_BLOCK_FRAMES = 1000  # a long recording's logits need not fit in memory
_EDGE_FRAMES = 3  # beside a word, where a letter that it lacks would be
_LEAST_NATS = 0.01  # keeps a logarithm finite
_NEWTON_STEPS = 20  # more than so few weights need to converge
_RIDGE = 1.0  # a small validation set would otherwise give extreme weights


def token_probability(probabilities: np.ndarray, tokens: np.ndarray) -> float:
    """A word's raw confidence: the mean of its tokens' probabilities, each at its best frame.

    Both arrays have an entry for each frame with a token. A run of equal `tokens` is one token.
    """
    if not len(tokens):
        return 0.0
    begins = np.flatnonzero(np.diff(tokens, prepend=-1))
    return float(np.maximum.reduceat(probabilities, begins).mean())


def evidence_for(words: Sequence[Span], decoded: Decoded, logits: Any) -> np.ndarray:
    """[words, any]: each word's raw confidence, then all else that tells whether it is right."""
    path = decoded.path
    surprise = np.empty(len(path))  # of the path, in nats
    entropy = np.empty(len(path))
    for start in range(0, len(path), _BLOCK_FRAMES):
        block = slice(start, min(len(path), start + _BLOCK_FRAMES))
        scores = torch.tensor(np.asarray(logits[block], np.float32)).log_softmax(1).numpy()
        surprise[block] = -scores[np.arange(len(scores)), path[block]]
        entropy[block] = -(np.exp(scores) * scores).sum(1)
    runs = np.diff(path, prepend=-1).astype(bool).cumsum()

    rows = []
    for _, start, end in words:
        tokens = start + np.flatnonzero(decoded.is_token[start:end])
        around = slice(max(0, start - _EDGE_FRAMES), end + _EDGE_FRAMES)
        sums = _LEAST_NATS + np.array([entropy[around].sum(), surprise[around].sum()])
        row = [token_probability(np.exp(-surprise[tokens]), runs[tokens]), *np.log(sums)]
        row += [entropy[start:end].max(), np.log1p(len(set(runs[tokens])))]
        if decoded.leads is not None:
            row.append(np.sqrt(np.median(decoded.leads[start:end])))
        rows.append(row)
    return np.array(rows, np.float64)


def are_right(words: Sequence[str], reference: str, normalise: Normaliser) -> list[bool]:
    """By their alignment with the reference. Text without spaces is aligned by its characters."""

    def parts(text: str) -> list[str]:
        return [part for word in normalise.words(text) for part in unspaced_parts(word)]

    owned = [(number, part) for number, word in enumerate(words) for part in parts(word)]
    edits = Levenshtein.editops([part for _, part in owned], parts(reference))
    wrong = {owned[edit.src_pos][0] for edit in edits if edit.tag != "insert"}
    return [number not in wrong for number in range(len(words))]


class Calibration(NamedTuple):
    """A logistic regression, from a word's evidence to the chance that it is right."""

    weights: list[float]
    bias: float

    @classmethod
    def fit(cls, evidence: np.ndarray, is_right: np.ndarray) -> "Calibration":
        mean = evidence.mean(0)
        deviation = evidence.std(0).clip(min=0.1)
        x = np.column_stack([(evidence - mean) / deviation, np.ones(len(evidence))])
        # Platt's targets: a few words that are all right do not prove that every word is.
        right = is_right.sum()
        targets = np.where(is_right, (right + 1) / (right + 2), 1 / (len(x) - right + 2))
        ridge = np.diag([*[_RIDGE] * len(mean), 1e-6])
        weights = np.zeros(x.shape[1])
        for _ in range(_NEWTON_STEPS):
            chances = _sigmoid(x @ weights)
            curvature = (x.T * chances * (1 - chances)) @ x + ridge
            weights += np.linalg.solve(curvature, x.T @ (targets - chances) - ridge @ weights)
        scaled = weights[:-1] / deviation
        return cls(scaled.tolist(), float(weights[-1] - scaled @ mean))

    def __call__(self, evidence: np.ndarray) -> np.ndarray:
        return _sigmoid(evidence @ self.weights + self.bias)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2
