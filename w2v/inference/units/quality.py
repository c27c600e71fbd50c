"""How much units say about phones, in the HuBERT paper's measures."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from w2v.data.utterance import Utterance
from w2v.inference.alignments import Alignments


def entropy(counts: np.ndarray) -> float:
    """In nats."""
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def phone_counts(
    labelled: Iterable[tuple[Utterance, np.ndarray]],
    alignments: Alignments,
    centre: float,
    shift: float,
    clusters: int,
) -> np.ndarray:
    """[phones, clusters], over the frames that have a phone. The times are in seconds."""
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(clusters, np.int64))
    for utterance, labels in labelled:
        if alignments.of(utterance):
            phones = alignments.labels_at(utterance, centre + shift * np.arange(len(labels)))
            for phone, label in zip(phones, labels, strict=True):
                if phone is not None:
                    counts[phone][label] += 1
    return np.array(list(counts.values())).reshape(-1, clusters)


def phone_measures(counts: np.ndarray) -> dict[str, float]:
    """PNMI is the share of the uncertainty about a frame's phone that its unit removes."""
    of_phones = entropy(counts.sum(1))
    shared = of_phones + entropy(counts.sum(0)) - entropy(counts)
    return {
        "phone purity": float(counts.max(0).sum() / counts.sum()),
        "cluster purity": float(counts.max(1).sum() / counts.sum()),
        "PNMI": shared / of_phones if of_phones else 0.0,
    }
