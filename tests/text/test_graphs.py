"""LF-MMI's graphs, and both searches on scores made by hand."""

import itertools

import numpy as np
import pytest
import torch

from tests.helpers import assert_near
from w2v.data.utterance import Utterance
from w2v.decoding.beam_search import BeamSearch
from w2v.decoding.chain import EDGE, ChainUnits
from w2v.decoding.chain_search import ChainSearch
from w2v.decoding.openfst import read_graph, write_graph
from w2v.decoding.search import SearchOptions
from w2v.errors import W2VError
from w2v.ops.forward_backward import SharedGraph, each_log_total
from w2v.text.tokens import Tokens
from w2v.text.transcripts import TranscriptStats

LEXICON = {
    "a": [["AH"], ["EY"]],
    "to": [["T", "UW"]],
    "two": [["T", "UW"]],
    "tate": [["T", "EY", "T"]],
}
SENTENCES = ["a two", "to a tate", "tate"]
CENSUS = TranscriptStats.of(Utterance(text, "", text) for text in SENTENCES)
ARPA = """\\data\\
ngram 1=7
ngram 2=2

\\1-grams:
-1 <unk>
-99 <s> 0
-1 </s>
-1 A -0.5
-1 TO 0
-1.5 TWO 0
-1 TATE 0

\\2-grams:
-0.1 A TWO
-0.1 TO A

\\end\\
"""


def scores_along(units, phones):
    """Two frames for each phone, with every other pdf unlikely."""
    numbers = [units.phones.index(phone) for phone in phones.split()]
    pdfs = [
        units.pdf(*pair) + loop
        for pair in zip([EDGE, *numbers], numbers, strict=False)
        for loop in (0, 1)
    ]
    return 25 * (np.eye(units.pdf_count, dtype=np.float32)[pdfs] - 1)


def total(scores, graph):
    scores = torch.as_tensor(scores)[None]
    return float(each_log_total(scores, torch.tensor([scores.shape[1]]), [graph])[0])


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("biphones", [None, 0, 0.9])
def test_each_path_of_a_transcript_has_the_same_weight_in_the_denominator(order, biphones):
    units = ChainUnits.build(CENSUS, LEXICON, order, biphones)
    numerator, denominator = units.numerator(["a", "two"]), units.denominator()
    for phones in ("AH T UW", "<sil> EY T UW", "EY <sil> T UW <sil>"):
        scores = scores_along(units, phones)
        assert -20 < total(scores, numerator) == pytest.approx(total(scores, denominator), abs=1e-3)
    assert total(scores_along(units, "T UW AH"), numerator) < -40
    # The denominator is a distribution over sequences: their weights sum to 1 over all lengths.
    lengths = torch.arange(1, 400)
    totals = SharedGraph(denominator).log_total(torch.zeros(399, 399, units.pdf_count), lengths)[0]
    assert (
        0.6 < totals.exp().sum() <= 1.001
        if order == 1
        else totals.exp().sum() == pytest.approx(1, abs=1e-3)
    )


def test_the_shortest_path_has_one_frame_a_phone_also_for_unseen_text():
    units = ChainUnits.build(CENSUS, LEXICON, 3, None)
    graph = units.numerator(["tate", "tate", "a"])
    assert [total(torch.zeros(n, units.pdf_count), graph) > -np.inf for n in (6, 7)] == [
        False,
        True,
    ]


def test_graphs_go_through_openfst_files(tmp_path):
    units = ChainUnits.build(CENSUS, LEXICON, 3, 0)
    graph, scores = units.denominator(), torch.randn(12, units.pdf_count)
    write_graph(graph, tmp_path / "den.fst")
    assert_near(
        total(scores, read_graph(tmp_path / "den.fst", units.pdf_count)), total(scores, graph)
    )
    # As in Kaldi's graphs: pdfs on the arcs, two of them into one state, and a start that is not 0.
    (tmp_path / "den.txt").write_text("5 2 1 1 0.5\n5 2 2 2\n2 2 3 3 1.0\n2 0.25\n")
    expected = np.logaddexp(scores[0, 0] - 0.5, scores[0, 1]) + scores[1, 2] - 1.25
    assert_near(total(scores[:2], read_graph(tmp_path / "den.txt", 3)), expected)
    with pytest.raises(W2VError, match="labels from 1 to 3, and this model's pdfs are 1 to 2"):
        read_graph(tmp_path / "den.txt", 2)
    (tmp_path / "cut.fst").write_bytes((tmp_path / "den.fst").read_bytes()[:200])
    with pytest.raises(W2VError, match="fst is damaged"):
        read_graph(tmp_path / "cut.fst", 99)


@pytest.fixture
def lm(tmp_path):
    (tmp_path / "lm.arpa").write_bytes(ARPA.replace("\n", "\r\n").encode("utf-8-sig"))
    return str(tmp_path / "lm.arpa")


@pytest.mark.parametrize("biphones", [None, 0.9])
def test_the_chain_search_lets_the_language_model_choose_and_times_the_words(lm, biphones):
    units = ChainUnits.build(CENSUS, LEXICON, 3, biphones)
    search = ChainSearch(units, SearchOptions(lm=lm))
    spans = search(scores_along(units, "<sil> T UW EY <sil> T UW T EY T"), 1.0, 0.0).words
    assert spans == [("to", 2, 6), ("a", 6, 8), ("two", 10, 14), ("tate", 14, 20)]


@pytest.mark.parametrize("biphones", [None, 0])
def test_the_chain_search_finds_the_best_of_all_paths(biphones):
    units = ChainUnits.build(CENSUS, LEXICON, 2, biphones)
    ways = [((0,), None, np.log(0.2 / 0.8))]
    for word, count in units.words.items():
        ways += [(way, word, np.log(0.8 * count / 6)) for way in units.pronunciations(word)]

    def paths(left, frames):
        """The pdfs, the words and the score of each path that follows this phone."""
        if not frames:
            yield [], [], 0.0
        for phones, word, score in ways if left else ways[1:]:
            firsts = list(map(units.pdf, (left, *phones), phones))
            for loops in itertools.product(range(frames), repeat=len(phones)):
                pdfs = [
                    p + (n > 0) for p, k in zip(firsts, loops, strict=True) for n in range(k + 1)
                ]
                for more, words, rest in paths(phones[-1], frames - len(pdfs)):
                    yield pdfs + more, [word, *words], score + rest

    pdfs, words, scores = zip(*paths(EDGE, 5), strict=True)
    search = ChainSearch(units, SearchOptions())
    for logits in np.random.default_rng(0).normal(0, 2, (20, 5, units.pdf_count)):
        best = (logits[np.arange(5), pdfs].sum(1) + scores).argmax()
        decoded = search(logits, 1.0, 0.0)
        assert decoded.path.tolist() == pdfs[best]
        assert len(decoded.words) == sum(map(bool, words[best]))
    assert len(search(np.full((5, units.pdf_count), np.nan), 1.0, 0.0).path) == 5


def test_the_beam_search_lets_the_language_model_choose_and_times_the_words(lm):
    tokens = Tokens.build(CENSUS, None, LEXICON, "|", "", 0)
    path = [
        tokens.names.index(name)
        for name in ["<blank>", "T", "T", "UW", "|", "EY", "|", "<blank>", "T", "UW"]
    ]
    spans = BeamSearch(tokens, SearchOptions(lm=lm))(
        20 * np.eye(len(tokens.names))[path], 1, 0
    ).words
    assert spans == [("to", 1, 4), ("a", 5, 6), ("two", 8, 10)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARPA[:-20], "cut short"),
        (ARPA.replace("-1 TO", "TO"), "line 10"),
        ("\\data\\\n", "no ARPA"),
    ],
)
def test_a_bad_language_model_is_refused_by_both(text, message, tmp_path):
    (tmp_path / "lm").write_text(text)
    tokens, units = (
        Tokens.build(CENSUS, None, {}, "|", "", 0),
        ChainUnits.build(CENSUS, {}, 2, None),
    )
    for search, model in ((BeamSearch, tokens), (ChainSearch, units)):
        with pytest.raises(W2VError, match=message):
            search(model, SearchOptions(lm=str(tmp_path / "lm")))
