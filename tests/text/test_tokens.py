import jiwer
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import REPO
from w2v.checkpoints.native import Checkpoint
from w2v.data.utterance import Utterance
from w2v.decoding.beam_search import BeamSearch
from w2v.decoding.search import SearchOptions
from w2v.errors import W2VError
from w2v.text.error_rates import Errors, Scorer
from w2v.text.lexicon import MOST_TOKENS
from w2v.text.normalise import Normaliser, fold, words_of
from w2v.text.tokens import Tokens
from w2v.text.transcripts import TranscriptStats

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
# Each is changed by some normalisation, or is what another is changed to.
AWKWARD = [*"aAhHiIİ\u0131ßẞΣσς'\u2018\u2019.-_é\u0301\u0307\u00ad\u200b\u200d\u0915\u0958"]  # noqa: RUF001
ARMENIAN = "\u053b\u0576\u0579\u057a\u0565\u055e\u057d \u0565\u057d\u0589"  # How are you?


def tokens_for(text, listed=None, lexicon=None, separator="|", surround="", replabel=0):
    stats = TranscriptStats.of([Utterance("u", "", text)])
    return Tokens.build(stats, listed, lexicon or {}, separator, surround, replabel)


def spelt(tokens, text):
    return " ".join(tokens.names[label] for label in tokens.encode(words_of(text)))


def decoded(tokens, text):
    path = [
        step for label in tokens.encode(words_of(text)) for step in (label, label, tokens.blank)
    ]
    return " ".join(span.text for span in tokens.words(path))


def test_wav2letters_conventions():
    assert spelt(tokens_for("hello all"), "Hello ALL") == "h e l l o | a l l"
    assert spelt(tokens_for("hello", surround="|"), "hello") == "| h e l l o |"
    assert spelt(tokens_for("a1", replabel=2), "aa 111 aaaa") == "a <1> | 1 <2> | a <2> a"
    assert tokens_for("b a").names == ["a", "b", "|", "<blank>"]
    aliased = tokens_for("a", [["|"], ["A", "á"], ["b"]])
    assert aliased.encode(["ába"]) == [1, 2, 1]


@seeded
@given(
    st.text("aAbéE\u0301 1'ßж語กำ\u094d<>#\t", min_size=1),
    st.sampled_from(["", "|", "@"]),
    st.integers(0, 3),
)
def test_any_script_comes_back_from_its_labels(text, surround, replabel):
    if fold(text):
        assert decoded(tokens_for(text, surround=surround, replabel=replabel), text) == fold(text)


def test_composition_case_and_apostrophes_make_no_difference():
    assert fold(" CAFE\u0301\u00a0l\u2019Été\u200b ") == "café l'été"


def test_phones_and_word_pieces():
    phones = tokens_for("to be", lexicon={"to": [["T", "UW"]], "be": [["B", "IY"], ["B", "IH"]]})
    assert (spelt(phones, "to be"), decoded(phones, "to be")) == ("T UW | B IY", "to be")
    assert phones.unknown("bt") == ["bt"]  # its letters are not phones
    pieces = tokens_for("to be", None, {"to": [["_to"]], "bee": [["_b", "ee"]]}, "_")
    assert (spelt(pieces, "to bee"), decoded(pieces, "to bee")) == ("_to _b ee", "to bee")


def test_a_separator_inside_a_word_is_unknown():
    assert tokens_for("a|b").unknown("a|b") == ["|"]
    (message,) = tokens_for("a|b").mismatches(TranscriptStats.of([Utterance("u", "", "a|b")]))
    assert "'|' is the word separator. Set task.word_separator" in message
    with pytest.raises(W2VError, match=r"word_separator='\|' is not among.*perhaps '_'"):
        tokens_for("a", [["a"], ["_"]])


def reached(tokens, text):
    return [tokens.names[label] for label in tokens.encode(tokens.normalise.words(text))]


def fitted(names, setting=None):
    normalise = Normaliser.from_setting(setting).keeping(names)
    return Tokens([*names, "|", "<blank>"], len(names) + 1, normalise=normalise)


@seeded
@given(
    st.lists(st.sampled_from(AWKWARD), min_size=1, unique=True),
    st.sampled_from([None, "all", "none", "turkish", ["turkish", "punctuation"]]),
)
def test_every_token_of_a_vocabulary_can_be_reached(names, setting):
    tokens = fitted([*names, "0"], setting)
    for name in names:
        assert reached(tokens, f"0{name}0") == ["0", name, "0"]


def test_letters_are_spelt_in_the_form_that_the_tokens_have():
    assert reached(fitted(["e", "\u0301"]), "é") == ["e", "\u0301"]
    assert reached(fitted(["\u1112", "\u1161", "\u11ab"]), "한") == ["\u1112", "\u1161", "\u11ab"]
    assert reached(fitted(["Δ", "Σ"]), "ΔΣ") == ["Δ", "Σ"]  # the last becomes a final sigma
    assert reached(fitted(["a", "[noise]"], "all"), "A, [NOISE]") == ["a", "|", "[noise]"]
    assert fitted(["a"]).unknown("é") == ["é"]


def test_case_is_kept_only_where_it_tells_tokens_apart():
    assert fitted([*"AbHhS"]).normalise("SbAH B") == "SbAH b"
    assert fitted([*"ABHS"]).normalise("SbAH") == "sbah"
    capitals = fitted([*"IİNC"]).normalise
    assert (capitals("İNCI"), capitals.upper(capitals("İNCI"))) == ("inc\u0131", "İNCI")


@pytest.mark.parametrize(
    ("setting", "text", "expected"),
    [
        (None, "İnce, Irmak!", "ince irmak"),
        ("case", "İnce, Irmak!", "ince, irmak!"),
        ("turkish", "İnce, Irmak!", "ince, \u0131rmak!"),
        ("none", "Cafe\u0301  l\u2019Été.", "Café l'Été."),
        ("punctuation", "“Well-known”, isn\u2019t 'it'?", "Well known isn't it"),
        (["case", "punctuation"], "¿Qué? 5% <UNK> [noise] (a_b)", "qué 5% <unk> [noise] a b"),
        ("all", "GREEN <COMMA> TABLE<PERIOD> [noise]", "green table"),
        ("all", ARMENIAN, "\u056b\u0576\u0579\u057a\u0565\u057d \u0565\u057d"),
        ("all", "है| घर |", "है घर"),
        ("all", "你好\uff0c世界。", "你好世界"),
        ("all", "नमस्ते। col·legi", "नमस्ते col·legi"),
        ("all", "...", ""),
    ],
)
def test_each_normalisation(setting, text, expected):
    normalise = Normaliser.from_setting(setting)
    assert normalise(text) == expected == normalise(expected)
    assert Normaliser.of(normalise.stored()) == normalise


def test_by_default_a_lexicons_words_stay_whole():
    assert Normaliser.from_setting(None, has_lexicon=True)("Well-known [x]") == "well-known [x]"


def test_a_stored_normalisation_keeps_its_meaning_and_its_run_resumes():
    stored = Normaliser.of({"normalisation": {"steps": ["case", "punctuation"], "kept": ""}})
    assert stored("A <COMMA> b|") == "a <comma> b|"
    assert len(stored.words(ARMENIAN)) == 3
    assert Normaliser.from_setting("all").continues(stored)
    assert not Normaliser.from_setting("case").continues(stored)
    assert not stored.continues(Normaliser.from_setting("all"))


def test_a_tag_or_a_bar_stays_if_it_is_a_token():
    normalise = Normaliser.from_setting("all").keeping(["a", "|", "[NOISE]"])
    assert normalise("a| [noise] <comma>") == "a| [noise]"
    assert Normaliser.of(normalise.stored()) == normalise
    assert fold.for_scoring(["a", "[noise]"])("A, [noise] <COMMA>") == "a [noise]"


def test_words_are_spelt_with_the_longest_tokens():
    listed = [[token] for token in ["|", "t", "tʰ", "a", "aa1", "m", "<unk>"]]
    tokens = tokens_for("tʰaa1 tam", listed)
    assert spelt(Tokens.of(tokens.stored()), "tʰaa1 taam") == "tʰ aa1 | t a a m"
    assert decoded(tokens, "tʰaa1 taam") == "tʰaa1 taam"
    earlier = tokens.stored()
    del earlier["tokens"]["longest_first"]
    assert Tokens.of(earlier).unknown("aa1") == ["1"]


def test_a_vocabulary_that_names_no_normalisation_keeps_the_first_releases():
    stored = Checkpoint.read(REPO / "tests/released/v1/runs/ctc/checkpoints/last.pt")
    assert Normaliser.of(stored.vocabulary)("İH") == "i\u0307h"
    with pytest.raises(W2VError, match="normalise=lower is unknown"):
        Normaliser.from_setting("lower")


def test_what_lower_casing_may_lose_is_said():
    def doubts(text, setting=None):
        stats = TranscriptStats.of([Utterance("u", "", text)], Normaliser.from_setting(setting))
        return " ".join(stats.doubts())

    assert "normalise=none" in doubts("SbAH Alxyr") and not doubts("SbAH Alxyr", "none")
    assert "normalise=[turkish,punctuation,tags]" in doubts("İnce Irmak")
    assert not doubts("İnce Irmak", ["turkish", "punctuation", "tags"])
    assert not doubts("I met Mr. McCoy at the door of his house in the town")
    assert not doubts("I flew to İstanbul " + "and then we went home again " * 5)
    with pytest.raises(W2VError, match=r"normalise=turkish.*normalise=case"):
        TranscriptStats.of([Utterance("u", "", "I\u015f\u0131k")]).check_case()


def test_too_many_tokens_are_refused():
    pieces = {"a": [[f"p{n}" for n in range(MOST_TOKENS)]]}
    with pytest.raises(W2VError, match="100,001 tokens, and the limit is 100,000"):
        tokens_for("a", lexicon=pieces)


@seeded
@given(
    st.lists(
        st.tuples(*[st.lists(st.sampled_from(["a", "b", "ab", "é"]), min_size=n) for n in (1, 0)]),
        min_size=1,
    )
)
def test_error_counts_equal_jiwers(pairs):
    texts = [[" ".join(words) for words in side] for side in zip(*pairs, strict=True)]
    for units, process in (
        (pairs, jiwer.process_words),
        (zip(*texts, strict=True), jiwer.process_characters),
    ):
        ours, theirs = Errors(), process(*texts)
        for reference, hypothesis in units:
            ours.add(reference, hypothesis)
        counts = theirs.substitutions, theirs.insertions, theirs.deletions
        assert ours == Errors(*counts, theirs.hits + theirs.substitutions + theirs.deletions)


@pytest.mark.parametrize(("tokens", "wer", "cer"), [("", 0, 0), (",", 50, 10)])
def test_only_the_marks_that_a_model_can_write_are_scored(tokens, wer, cer):
    scorer = Scorer(fold.for_scoring([*"aehlnopstx", *tokens]))
    scorer.add("Stop, then.", "STOP THEN")
    assert (scorer.words.percent, scorer.characters.percent) == (wer, cer)


@pytest.mark.parametrize("text", [None, "no. on.", "oo nn"])
def test_punctuation_takes_no_time(text, tmp_path):
    tokens = tokens_for("no.")
    path = [tokens.label(name) if name != "_" else tokens.blank for name in "_no______._"]
    spans = tokens.words(path)
    if text:  # a word of the language model, and then one outside it
        (tmp_path / "lm.txt").write_text(text)
        search = BeamSearch(tokens, SearchOptions(lm=str(tmp_path / "lm.txt")))
        spans = search(30 * np.eye(len(tokens.names))[path], 0.5, 0.0).words
    assert spans == [("no.", 1, 3)]


def test_the_notice_on_case_says_what_comes_out():
    notice = str(Normaliser.from_setting("all"))
    assert "learnt and scored without regard to case" in notice
    assert "Output is in upper case if all the training text was" in notice
    assert "Output" not in str(Normaliser.from_setting("none"))
