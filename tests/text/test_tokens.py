import gzip

import jiwer
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import shared
from w2v.data.utterance import Utterance
from w2v.errors import W2VError
from w2v.text.error_rates import Errors
from w2v.text.lexicon import read_lexicon, read_tokens
from w2v.text.normalise import fold, words_of
from w2v.text.tokens import Tokens
from w2v.text.transcripts import TranscriptStats

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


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
    with pytest.raises(W2VError, match=r"word_separator='\|' is not among.*perhaps '_'"):
        tokens_for("a", [["a"], ["_"]])


def test_the_toolkits_own_files():
    lists = shared("data/lists")
    assert read_tokens(lists / "wav2letter/letters.lst")[:3] == [["|"], ["'"], ["a"]]
    assert read_tokens(lists / "fairseq/dict.ltr.txt")[:2] == [["|"], ["E"]]
    assert read_lexicon(lists / "wav2letter/words.lst")["you"] == [["y", "o", "u", "|"]]
    assert read_lexicon(shared("data/lang/lexicon.txt"))["a"] == [["AH"], ["EY"]]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffRÉ\tR EY\r\n\r\nré R IY\r\nno N OW".encode(),
        "RE\u0301 R EY\nRE\u0301 R IY\nNO N OW\n".encode("utf-16"),
        "Our lexicon\nré\t0.9\t1.5\tR EY\nré\t0.1\t1.0\tR IY\nno\t1\t0.2\tN OW\n".encode(),
        ";;; CMUdict\nRÉ  R EY\nRÉ(2)  R IY # name\nNO  N OW\n".encode(),
        gzip.compress("ré 1.0 R EY\nré 0.3 R IY\nno 1.0 N OW\n".encode(), mtime=0),  # a stable id
        '# my words\nWord;Pronunciation\n"ré";"R EY"\nré;R IY\nno;N OW\n'.encode(),
    ],
)
def test_a_lexicon_as_people_save_it(saved, tmp_path):
    (tmp_path / "lexicon").write_bytes(saved)
    assert read_lexicon(tmp_path / "lexicon") == {
        "ré": [["R", "EY"], ["R", "IY"]],
        "no": [["N", "OW"]],
    }


def test_punctuation_is_a_token_and_mistakes_name_their_line(tmp_path):
    file = tmp_path / "list"
    file.write_text('# 3\n, 2\n" 1\n; 1\n')
    assert read_tokens(file) == [["#"], [","], ['"'], [";"]]
    file.write_text("a\nb\na\n")
    with pytest.raises(W2VError, match="line 3: 'a' is on line 1 too"):
        read_tokens(file)
    with pytest.raises(W2VError, match="line 1: a word needs its tokens"):
        read_lexicon(file)
    file.write_text("to\tT UW\tchecked\n")
    with pytest.raises(W2VError, match="line 1: there is a column after the tokens"):
        read_lexicon(file)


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
