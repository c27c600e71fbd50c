"""What `lm=` takes, words outside it, and hotwords."""

import functools
import gzip
import itertools
import logging
import math
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from w2v.data.utterance import Utterance
from w2v.decoding import chain, language_model, viterbi
from w2v.decoding.arpa import Ngram, read_arpa
from w2v.decoding.beam_search import BeamSearch
from w2v.decoding.chain import EDGE, ChainUnits
from w2v.decoding.chain_search import ChainSearch
from w2v.decoding.kneser_ney import kneser_ney
from w2v.decoding.ngrams import START
from w2v.decoding.search import SearchOptions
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
    def save(contents, name="lm"):
        path = tmp_path / name
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return str(path)

    return save


def heard(text, sureness=20.0, tokens=TOKENS):
    path = [step for label in tokens.encode(text.split()) for step in (label, tokens.blank)]
    return sureness * np.eye(len(tokens.names))[path]


def said(search, logits):
    return search(logits, 1.5, 0.0).text


def closed(lm, **settings):
    return searching(lm=str(lm), unknown_score=None, **settings)


def searching(tokens=TOKENS, **options):
    return BeamSearch(tokens, SearchOptions(**options))


def in_phones(**options):
    return ChainSearch(UNITS, SearchOptions(**options))


@pytest.mark.parametrize(
    ("contents", "encoding"),
    [
        (gzip.compress(ARPA.encode(), mtime=0), None),
        (ARPA.replace("-1\t</s>\n", ""), None),
        (ARPA.replace("-99\t<s>\t-0.4\n", ""), None),
        ("\ufeff" + ARPA.replace("\n", "\r\n"), None),
        (ARPA.replace("-0.2", "3.1e-07"), None),
        (ARPA.replace("green table", "green table\t-0.1"), None),
        ("Made by hand\n" + ARPA.replace("\t", " ").replace("1=6", "1=60"), None),
        (ARPA.encode("utf-16"), None),
        (ARPA.encode("cp1252"), "cp1252"),
    ],
    ids=[
        "gzip",
        "no end",
        "no start",
        "notepad",
        "positive",
        "last back-off",
        "layout",
        "utf-16",
        "code page",
    ],
)
def test_an_arpa_file_is_read_once_however_it_was_saved(contents, encoding, saved, cache):
    lm = saved(contents)
    assert said(closed(lm, encoding=encoding), heard("green table café")) == "green table café"
    (copy,) = cache.glob("lm/*/*")
    written = copy.stat().st_mtime_ns
    assert said(closed(lm, encoding=encoding), heard("café")) == "café"
    assert copy.stat().st_mtime_ns == written


def test_an_ngram_of_a_word_without_a_unigram_is_refused_by_its_line(saved):
    with pytest.raises(W2VError, match=r"line 14.*'bell' has no 1-gram"):
        closed(saved(ARPA.replace("green table", "green bell")))


def test_dividing_by_the_priors_brings_back_faint_letters(saved):
    logits = heard("table", sureness=8.0)
    logits[:, TOKENS.blank] += 9
    offsets = -9.0 * (np.arange(len(TOKENS.names)) == TOKENS.blank)
    assert said(closed(saved(ARPA)), logits) == ""
    assert said(closed(saved(ARPA), offsets=offsets), logits) == "table"


@pytest.mark.optin
def test_a_kenlm_binary_scores_as_its_arpa_file_does(saved):
    pytest.importorskip("kenlm", reason="KenLM's binding has no wheels: pip install kenlm")
    for logits in np.random.default_rng(0).normal(0, 3, (5, 60, len(TOKENS.names))):
        assert said(closed(BINARY), logits) == said(closed(saved(ARPA)), logits) != ""


def test_a_kenlm_binary_needs_to_be_whole_and_needs_the_binding(saved, monkeypatch):
    for size in (20, -3, -40):
        with pytest.raises(W2VError, match="cut short"):
            closed(saved(BINARY.read_bytes()[:size]))
    monkeypatch.setitem(sys.modules, "kenlm", None)
    for search in (searching, in_phones):
        with pytest.raises(W2VError, match="pip install kenlm"):
            search(lm=str(BINARY))


@pytest.mark.parametrize("arpa", [ARPA, ARPA.replace("-2\t<unk>\n", "")], ids=["unk", "none"])
def test_a_word_outside_the_model_needs_clear_evidence(arpa, saved):
    search = searching(lm=saved(arpa))
    assert search(heard("green bell table"), 1.5, 0.0).words == [
        ("green", 0, 9),
        ("bell", 12, 19),
        ("table", 22, 31),
    ]
    assert said(search, heard("green tabre", sureness=30)) == "green tabre"
    assert said(search, heard("green tabre", sureness=8)) == "green table"
    assert "bell" not in said(closed(saved(arpa)), heard("green bell"))
    listed = searching(lm=saved(arpa), lexicon=saved("green g r e e n", "lexicon"))
    assert "bell" not in said(listed, heard("green bell"))


def test_a_long_recording_loses_no_word_between_windows(saved):
    logits = heard(" ".join(["green bell table"] * 1000))
    assert len(logits) > 30_000
    spans = searching(lm=saved(ARPA), beam=5)(logits, 1.5, 0.0).words
    assert spans == TOKENS.words(logits.argmax(1))


def test_a_separator_that_a_tag_holds_leaves_other_words_possible(saved):
    names = [*(name.replace("|", "/") for name in TOKENS.names), "</s>"]
    search = searching(Tokens(names, TOKENS.blank, "/"), lm=saved(ARPA))
    assert said(search, np.pad(heard("green bell"), [(0, 0), (0, 1)])) == "green bell"


def test_every_silent_token_serves_as_the_blank(saved):
    tokens = Tokens([*TOKENS.names[:-1], "<s>", "<pad>"], len(TOKENS.names))
    logits = np.pad(heard("green table"), [(0, 0), (0, 1)])
    assert said(searching(tokens, lm=saved(ARPA)), logits) == "green table"


def test_a_lexicons_spellings_are_kept_however_many_others_are_foreign(saved, caplog):
    lexicon = saved("verde g r e e n\nbell B EH L\ntable T EY\n")
    assert said(searching(lexicon=lexicon), heard("green bell")) == "verde bell"
    assert "lacks 2 tokens of the lexicon: 'EH' (1), 'EY' (1)" in caplog.text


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
    search = in_phones(lm=saved("Green table.\nBell\n"))
    assert said(search, 25 * (np.eye(UNITS.pdf_count)[pdfs] - 1)) == "green table"
    assert "Set W2V_CACHE" in caplog.text


@pytest.mark.parametrize("name", ["train.csv", "train.JSONL.gz"])
def test_a_list_of_utterances_is_not_taken_for_sentences(name, tmp_path):
    (tmp_path / name).write_text("path,text\na.wav,green table\n")
    with pytest.raises(W2VError, match="paths and headings would become words"):
        in_phones(lm=str(tmp_path / name))


def ngrams_of(model):
    """By their words, shortest first."""
    word, probability, backoff, _, longer = (column.tolist() for column in model.rows)
    listed = [Ngram((), 0, 0)]
    for history, extensions in enumerate(itertools.pairwise(longer)):
        for row in range(*extensions):
            words = (*listed[history].words, model.words[word[row]])
            listed.append(Ngram(words, probability[row], backoff[row]))
    return {ngram.words: ngram for ngram in listed[1:]}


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
    model = kneser_ney(random_sentences(sentences), 4, least_count)
    ngrams = ngrams_of(model)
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

    model = kneser_ney((s[1:-1] for s in sentences), 2)
    for words, log_probability, _ in ngrams_of(model).values():
        expected = smoothed(continued, words[-1], continued, 1 / (len(continued) + 1))
        if len(words) == 2:
            after = Counter({b: n for (a, b), n in pairs.items() if a == words[0]})
            expected = smoothed(after, words[1], pairs, expected)
        assert log_probability == pytest.approx(
            -99 if words == ("<s>",) else math.log10(expected), 1e-5
        )


def test_the_flat_rows_score_as_backing_off_does_even_where_prefixes_are_pruned(saved):
    rng = random.Random(0)
    every = ngrams_of(kneser_ney(random_sentences(200), 4)).values()
    ngrams = {n.words: n for n in every if len(n.words) == 1 or rng.random() < 0.7}
    lines = ["\\data\\"]
    for order, group in itertools.groupby(ngrams.values(), lambda ngram: len(ngram.words)):
        lines += [f"\\{order}-grams:", *(f"{p} {' '.join(words)} {b}" for words, p, b in group)]
    model = read_arpa(Path(saved("\n".join([*lines, "\\end\\"]))))
    for sentence in random_sentences(200):
        words = ("<s>", *sentence, "</s>")
        expected = sum(
            math.log10(probability(ngrams, words[max(0, end - 4) : end]))
            for end in range(2, len(words) + 1)
        )
        total, state = viterbi.advance(model.rows, 0, 0, START)
        for word in words[1:]:
            score, state = viterbi.advance(model.rows, 0, state, model.words.index(word))
            total += score
        assert total + 99 == pytest.approx(expected, abs=1e-3)


def test_a_wide_beam_finds_the_best_of_all_paths(saved):
    tokens = Tokens(["a", "b", "|", "<blank>"], 3)
    sentences = ["a ab", "ab b a", "aa b", "b ab"]
    search = searching(tokens, lm=saved("\n".join(sentences)), unknown_score=None, beam=10_000)
    ngrams = ngrams_of(kneser_ney(map(str.split, sentences), 4))

    @functools.cache
    def of_text(words):
        if any((word,) not in ngrams for word in words):
            return -math.inf
        marked = ("<s>", *words, "</s>")
        grams = (marked[max(0, end - 4) : end] for end in range(2, len(marked) + 1))
        return sum(1.5 * math.log10(probability(ngrams, gram)) + 0.5 for gram in grams)

    paths = np.array(list(itertools.product(range(4), repeat=7)))
    texts = [tuple(span.text for span in tokens.words(path)) for path in paths.tolist()]
    for logits in np.random.default_rng(0).normal(0, 2, (20, 7, 4)):
        scores = logits[np.arange(7), paths].sum(1) + list(map(of_text, texts))
        assert search(logits, 1.5, 0.5).text == " ".join(texts[scores.argmax()])


def test_a_words_lead_is_how_far_behind_its_best_rival_is(saved):
    search = searching(lexicon=saved("bell b e l l\nbelt b e l t\ngreen g r e e n\n"))
    logits = heard("green bell green", sureness=30)
    logits[18, TOKENS.label("t")] = 27  # in place of the last l
    decoded = search(logits, 1.0, 0.0)
    leads = [np.median(decoded.leads[start:end]) for _, start, end in decoded.words]
    assert decoded.text == "green bell green"
    assert leads[1] == pytest.approx(3, abs=1e-3) and min(leads[0], leads[2]) > 15


def test_without_tuning_a_model_counts_only_as_far_as_it_has_the_words(saved):
    logits = heard("bell tabre green", sureness=8)
    assert said(searching(lm=saved(ARPA)), logits) != "bell tabre green"
    assert said(searching(lm=saved(ARPA), weighs_by_coverage=True), logits) == "bell tabre green"
    logits = heard("green table", sureness=5)
    logits[18, TOKENS.label("r")] = 5.5  # an unsure word shows no gap in the model
    assert said(searching(lm=saved(ARPA), weighs_by_coverage=True), logits) == "green table"


@pytest.mark.parametrize("text", ["在 家 里 吃 饭", "在家里吃饭了吗", "在 家里 吃饭"])
@pytest.mark.parametrize("separator", ["|", ""])
def test_a_script_without_spaces_takes_a_model_of_characters_or_words(text, separator, saved):
    tokens = Tokens(["<blank>", *"在再家里吃饭我了吗", *separator], 0, separator)
    logits = 12 * np.eye(len(tokens.names))[[7, 0, 1, 0, 3, 0, 4, 0, 5, 0, 6]]
    logits[2, 2] = 12.5  # it sounds alike
    assert said(searching(tokens, lm=saved(f"{text}\n" * 9)), logits) == "我在家里吃饭"


@pytest.mark.parametrize("lm", [None, ARPA], ids=["alone", "with a model"])
def test_a_hotword_wins_where_it_is_nearly_heard_and_nowhere_else(lm, saved):
    def with_hotwords(lines, logits):
        return said(searching(lm=lm and saved(lm), hotwords=saved(lines, "names")), logits)

    logits = heard("green tabre", sureness=20)
    logits[20, TOKENS.label("a")] = 15
    assert with_hotwords("Bell", logits) != "green tabra"
    for lines in (
        "Tabra",
        "Green-Tàbra.",
        "# mine\r\nbell\r\n\r\nGreen  Tabra\r\n",
        '"tabra";1,5',
        "tabra\t2",
    ):
        assert with_hotwords(lines, logits) == "green tabra"
    for lines in ("bell tabra", "abra"):
        assert "abra" not in with_hotwords(lines, logits)
    logits[20, TOKENS.label("a")] = 3
    assert "abra" not in with_hotwords("tabra", logits)
    assert with_hotwords("tabra 3", logits) == "green tabra"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("bell 747", "line 1.*write it as it is spoken"),
        ("# none", "has no hotwords"),
        ("Zoë", "'zoë'"),
    ],
)
def test_hotwords_that_cannot_serve_are_refused(lines, message, saved):
    with pytest.raises(W2VError, match=message):
        searching(hotwords=saved(lines))


def test_limits(saved, monkeypatch):
    with pytest.raises(W2VError, match="has no words"):
        closed(saved("...\n"))
    letters = " ".join(chr(0x4E00 + n) for n in range(chain.MOST_PHONES + 1))
    with pytest.raises(W2VError, match="10,001 different letters"):
        ChainUnits.build(TranscriptStats.of([Utterance("u", "", letters)]), {}, 3, None)
    monkeypatch.setattr(chain, "MOST_PHONE_NGRAMS", 10)
    with pytest.raises(W2VError, match=r"over 10 different 3-grams.*task\.phone_lm_order"):
        ChainUnits.build(STATS, {}, 3, None)
    monkeypatch.setattr(language_model, "MOST_TEXT_WORDS", 2)
    with pytest.raises(W2VError, match="over 2 words"):
        closed(saved("green table bell\n"))
