"""What `lm=` takes, and words outside it."""

import gzip
import itertools
import logging
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from w2v.data.utterance import Utterance
from w2v.decoding import chain, graph_search, language_model
from w2v.decoding.beam_search import BeamSearch
from w2v.decoding.chain import EDGE, ChainUnits
from w2v.decoding.graph_search import GraphSearch
from w2v.decoding.kneser_ney import KneserNey
from w2v.errors import W2VError
from w2v.text.tokens import Tokens
from w2v.text.transcripts import TranscriptStats

STATS = TranscriptStats.of([Utterance("u", "", "green table bell café")])
TOKENS = Tokens.build(STATS, None, {}, "|", "", 0)
UNITS = ChainUnits.build(STATS, {}, 2, None)
ARPA = """\\data\\
ngram 1=6
ngram 2=1

\\1-grams:
-2\t<unk>
-99\t<s>\t-0.4
-1\t</s>
-1\tgreen\t-0.3
-1\ttable\t-0.3
-1\tcafé\t-0.3

\\2-grams:
-0.2\tgreen table

\\end\\
"""
BINARY = Path(__file__).with_name("green.klm")  # KenLM's `build_binary trie` on ARPA


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("W2V_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def saved(tmp_path):
    def save(contents):
        path = tmp_path / "lm"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return str(path)

    return save


def heard(text, sureness=20.0, tokens=TOKENS):
    path = [step for label in tokens.encode(text.split()) for step in (label, tokens.blank)]
    return sureness * np.eye(len(tokens.names))[path]


def said(search, logits):
    return " ".join(span.text for span in search(logits, 1.5, 0.0))


def closed(lm, **settings):
    return BeamSearch(TOKENS, {}, str(lm), 20, unknown_score=None, **settings)


@pytest.mark.parametrize("contents", [ARPA, gzip.compress(ARPA.encode(), mtime=0)], ids=type)
@pytest.mark.beam
def test_kenlm_gets_a_sound_file_itself(contents, saved, cache):
    assert said(closed(saved(contents)), heard("green table café")) == "green table café"
    assert not cache.exists()


@pytest.mark.parametrize(
    ("contents", "encoding"),
    [
        ("\ufeff" + ARPA.replace("\n", "\r\n"), None),
        (ARPA.replace("-0.2", "3.1e-07"), None),
        (ARPA.replace("green table", "green table\t-0.1"), None),
        ("Made by hand\n" + ARPA.replace("\t", " ").replace("1=6", "1=60"), None),
        (ARPA.encode("utf-16"), None),
        (ARPA.encode("cp1252"), "cp1252"),
    ],
    ids=["notepad", "positive", "last back-off", "layout", "utf-16", "code page"],
)
@pytest.mark.beam
def test_a_file_that_kenlm_refuses_is_mended_once(contents, encoding, saved, cache):
    lm = saved(contents)
    assert said(closed(lm, encoding=encoding), heard("green table café")) == "green table café"
    (copy,) = cache.glob("lm/*/*")
    written = copy.stat().st_mtime_ns
    assert said(closed(lm, encoding=encoding), heard("café")) == "café"
    assert copy.stat().st_mtime_ns == written


@pytest.mark.parametrize("line", ["-1\t</s>\n", "-99\t<s>\t-0.4\n"])
@pytest.mark.beam
def test_a_model_without_a_sentences_start_or_end_is_refused_with_the_line_to_add(line, saved):
    mark = line.split()[1]
    with pytest.raises(W2VError, match=f"no 1-gram for {mark}.*Add the line '-99 {mark}'"):
        closed(saved(ARPA.replace(line, "")))
    advised = saved(ARPA.replace(line, f"-99 {mark}\n"))
    assert said(closed(advised), heard("green table")) == "green table"


@pytest.mark.beam
def test_dividing_by_the_priors_brings_back_faint_letters(saved):
    logits = heard("table", sureness=8.0)
    logits[:, TOKENS.blank] += 9
    offsets = -9.0 * (np.arange(len(TOKENS.names)) == TOKENS.blank)
    assert said(closed(saved(ARPA)), logits) == ""
    assert said(closed(saved(ARPA), offsets=offsets), logits) == "table"


@pytest.mark.beam
def test_a_kenlm_binary(saved):
    assert said(closed(BINARY), heard("green table café")) == "green table café"
    for size in (20, -3, -40):
        with pytest.raises(W2VError, match="cut short"):
            closed(saved(BINARY.read_bytes()[:size]))
    with pytest.raises(W2VError, match="is a KenLM binary"):
        GraphSearch(UNITS, {}, str(BINARY), 20)


@pytest.mark.parametrize("arpa", [ARPA, ARPA.replace("-2\t<unk>\n", "")], ids=["unk", "none"])
@pytest.mark.beam
def test_a_word_outside_the_model_needs_clear_evidence(arpa, saved):
    search = BeamSearch(TOKENS, {}, saved(arpa), 20)
    assert search(heard("green bell table"), 1.5, 0.0) == [
        ("green", 0, 9),
        ("bell", 12, 19),
        ("table", 22, 31),
    ]
    assert said(search, heard("green tabre", sureness=30)) == "green tabre"
    assert said(search, heard("green tabre", sureness=8)) == "green table"
    assert "bell" not in said(closed(saved(arpa)), heard("green bell"))
    listed = BeamSearch(TOKENS, {"green": [[*"green"]]}, saved(arpa), 20)
    assert "bell" not in said(listed, heard("green bell"))


@pytest.mark.beam
def test_a_long_recording_is_cut_between_words(saved):
    logits = heard(" ".join(["green bell table"] * 1000))
    assert len(logits) > 30_000
    spans = BeamSearch(TOKENS, {}, saved(ARPA), 5)(logits, 1.5, 0.0)
    assert spans == TOKENS.words(logits.argmax(1))


@pytest.mark.beam
def test_a_separator_that_a_tag_holds_leaves_other_words_possible(saved):
    names = [*(name.replace("|", "/") for name in TOKENS.names), "</s>"]
    search = BeamSearch(Tokens(names, TOKENS.blank, "/"), {}, saved(ARPA), 20)
    assert said(search, np.pad(heard("green bell"), [(0, 0), (0, 1)])) == "green bell"


@pytest.mark.beam
def test_every_silent_token_serves_as_the_blank(saved):
    tokens = Tokens([*TOKENS.names[:-1], "<s>", "<pad>"], len(TOKENS.names))
    logits = np.pad(heard("green table"), [(0, 0), (0, 1)])
    assert said(BeamSearch(tokens, {}, saved(ARPA), 20), logits) == "green table"


@pytest.mark.beam
def test_a_lexicons_spellings_are_kept_however_many_others_are_foreign(caplog):
    lexicon = {"verde": [[*"green"]], "bell": [["B", "EH", "L"]], "table": [["T", "EY"]]}
    assert said(BeamSearch(TOKENS, lexicon, None, 20), heard("green bell")) == "verde bell"
    assert "lacks 2 tokens of the lexicon: 'EH' (1), 'EY' (1)" in caplog.text


@pytest.mark.beam
def test_plain_text_is_normalised_built_once_and_built_again_when_it_changes(saved, cache, caplog):
    caplog.set_level(logging.INFO)
    lm = saved(gzip.compress("“Green table,”\n\nGREEN CAFÉ!\n".encode()))
    for _ in range(2):
        assert said(closed(lm), heard("green table café")) == "green table café"
    assert caplog.text.count("Building a 4-gram") == 1
    assert said(closed(saved("bell\n")), heard("bell")) == "bell"
    assert len(list(cache.glob("lm/*/*"))) == 1


def test_plain_text_for_lfmmi_and_without_a_cache(saved, cache, caplog):
    cache.write_text("not a folder")
    phones = [UNITS.phones.index(letter) for letter in "greentable"]
    pdfs = [UNITS.pdf(left, phone) for left, phone in zip([EDGE, *phones], phones, strict=False)]
    search = GraphSearch(UNITS, {}, saved("Green table.\nBell\n"), 20)
    assert said(search, 25 * (np.eye(UNITS.pdf_count)[pdfs] - 1)) == "green table"
    assert "Set W2V_CACHE" in caplog.text


@pytest.mark.parametrize("name", ["train.csv", "train.JSONL.gz"])
def test_a_list_of_utterances_is_not_taken_for_sentences(name, tmp_path):
    (tmp_path / name).write_text("path,text\na.wav,green table\n")
    with pytest.raises(W2VError, match="paths and headings would become words"):
        GraphSearch(UNITS, {}, str(tmp_path / name), 20)


def probability(ngrams, words):
    if words in ngrams:
        return 10 ** ngrams[words].probability
    history = ngrams.get(words[:-1])
    return 10 ** (history.backoff if history else 0) * probability(ngrams, words[1:])


def random_sentences(count):
    rng, words = random.Random(0), [f"w{n}" for n in range(300)]
    weights = [1 / n**1.3 for n in range(1, 301)]
    return [rng.choices(words, weights, k=rng.randint(1, 8)) for _ in range(count)]


@pytest.mark.parametrize(("sentences", "least_count"), [(1, 1), (300, 1), (300, 2)])
def test_after_any_history_the_words_sum_to_one(sentences, least_count):
    model = KneserNey(random_sentences(sentences), 4, least_count)
    ngrams = {ngram.words: ngram for ngram in model.ngrams()}
    assert len(ngrams) == sum(model.counts)
    words = [words for words in ngrams if len(words) == 1]
    for history in [(), *[h for h in ngrams if len(h) < 4][::17]]:
        assert sum(probability(ngrams, history + word) for word in words) == pytest.approx(1)


def test_a_bigram_model_equals_chen_and_goodmans_formulas():
    sentences = [["<s>", *words, "</s>"] for words in random_sentences(300)]
    pairs = Counter(pair for s in sentences for pair in itertools.pairwise(s))
    continued = Counter(word for _, word in pairs)

    def smoothed(counts, word, all_counts, lower):
        n = Counter(all_counts.values())
        y = n[1] / (n[1] + 2 * n[2])
        discount = [0, *(k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3))]
        spare = sum(discount[min(count, 3)] for count in counts.values())
        return (counts[word] - discount[min(counts[word], 3)] + spare * lower) / counts.total()

    for words, log_probability, _ in KneserNey((s[1:-1] for s in sentences), 2).ngrams():
        expected = smoothed(continued, words[-1], continued, 1 / (len(continued) + 1))
        if len(words) == 2:
            after = Counter({b: n for (a, b), n in pairs.items() if a == words[0]})
            expected = smoothed(after, words[1], pairs, expected)
        assert log_probability == pytest.approx(-99 if words == ("<s>",) else math.log10(expected))


@pytest.mark.beam
def test_limits(saved, monkeypatch):
    with pytest.raises(W2VError, match="over 10,000,000 n-grams"):
        GraphSearch(UNITS, {}, saved(ARPA.replace("2=1", "2=145000000")), 20)
    with pytest.raises(W2VError, match="has no words"):
        closed(saved("...\n"))
    letters = " ".join(chr(0x4E00 + n) for n in range(chain.MOST_PHONES + 1))
    with pytest.raises(W2VError, match="10,001 different letters"):
        ChainUnits.build(TranscriptStats.of([Utterance("u", "", letters)]), {}, 3, None)
    monkeypatch.setattr(graph_search, "MOST_NGRAMS", 6)
    with pytest.raises(W2VError, match="over 6 n-grams"):
        GraphSearch(UNITS, {}, saved(ARPA.replace("1=6", "1=1")), 20)
    monkeypatch.setattr(chain, "MOST_PHONE_NGRAMS", 10)
    with pytest.raises(W2VError, match=r"over 10 different 3-grams.*task\.phone_lm_order"):
        ChainUnits.build(STATS, {}, 3, None)
    monkeypatch.setattr(language_model, "MOST_TEXT_WORDS", 2)
    with pytest.raises(W2VError, match="over 2 words"):
        closed(saved("green table bell\n"))
