"""A word's confidence, and its calibration."""

import numpy as np
import pytest

from w2v.decoding.confidence import Calibration, are_right, evidence_for
from w2v.decoding.search import greedy_search
from w2v.text.normalise import Normaliser
from w2v.text.tokens import Tokens


def test_raw_confidence_is_the_mean_of_each_tokens_best_probability():
    # a a _ a | b
    best = {0: [0.6, 0.9], 3: [0.7], 5: [0.5]}
    path = [0, 0, 3, 0, 2, 1]
    chances = np.array([*best[0], 0.4, *best[3], 0.4, *best[5]])[:, None]
    logits = np.log(np.where(np.eye(4)[path], chances, (1 - chances) / 3))
    decoded = greedy_search(Tokens(["a", "b", "|", "<blank>"], 3))(logits, 1.0, 0.0)
    assert decoded.text == "aa b"
    assert evidence_for(decoded.words, decoded, logits)[:, 0] == pytest.approx([0.8, 0.5])


@pytest.mark.parametrize(
    ("words", "reference", "expected"),
    [
        (["THE", "RED", "CAT", "SAT"], "The cat sat down.", [True, False, True, True]),
        (["我", "再", "家里"], "我在家里", [True, False, True]),
    ],
)
def test_which_words_are_right(words, reference, expected):
    assert are_right(words, reference, Normaliser.from_setting("all")) == expected


def test_a_calibration_gives_the_true_chances():
    rng = np.random.default_rng(0)
    evidence = rng.normal(5, 2, (20_000, 3))
    chances = 1 / (1 + np.exp(3 - evidence @ [1.0, -0.3, 0.0]))
    calibration = Calibration.fit(evidence, rng.random(len(chances)) < chances)
    assert calibration(evidence) == pytest.approx(chances, abs=0.06)


def test_a_few_right_words_give_no_certainty():
    evidence = np.random.default_rng(0).normal(size=(8, 3))
    assert Calibration.fit(evidence, np.ones(8, bool))(evidence) == pytest.approx(0.9)
