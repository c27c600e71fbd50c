"""Lexicons and token files, as their tools write them and as people save them."""

import gzip
import resource

import pytest

from tests.helpers import run, shared
from w2v.errors import W2VError
from w2v.text import lexicon
from w2v.text.lexicon import MOST_TOKENS, read_lexicon, read_tokens
from w2v.text.normalise import Normaliser


@pytest.fixture
def saved(tmp_path):
    def save(text, name="list.txt", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return save


def joined(lexicon):
    return {word: " / ".join(map(" ".join, ways)) for word, ways in lexicon.items()}


def test_the_toolkits_own_files():
    lists = shared("data/lists")
    assert read_tokens(lists / "wav2letter/letters.lst")[:3] == [["|"], ["'"], ["a"]]
    assert read_tokens(lists / "fairseq/dict.ltr.txt")[:2] == [["|"], ["E"]]
    assert read_lexicon(lists / "wav2letter/words.lst")["you"] == [["y", "o", "u", "|"]]
    assert read_lexicon(shared("data/lang/lexicon.txt"))["a"] == [["AH"], ["EY"]]


@pytest.mark.parametrize(
    "contents",
    [
        "\ufeffRÉ\tR EY\r\n\r\nré R IY\r\nno N OW".encode(),
        "RE\u0301 R EY\nRE\u0301 R IY\nNO N OW\n".encode("utf-16"),
        "Ours\nword\tphones\nré\t0.9\t1.5\tR EY\nré\t0.1\t1.0\tR IY\nno\t1\t0.2\tN OW\n".encode(),
        ";;; CMUdict\nRÉ  R EY\nRÉ(2)  R IY # name\nNO  N OW\n".encode(),
        gzip.compress("ré 1.0 R EY\nré 0.3 R IY\nno 1.0 N OW\n".encode(), mtime=0),  # a stable id
        '# my words\nWord;Pronunciation\n"ré";"R EY"\nré;R IY\nno;N OW\n'.encode(),
    ],
)
def test_a_lexicon_as_people_save_it(contents, tmp_path):
    (tmp_path / "lexicon").write_bytes(contents)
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


@pytest.mark.parametrize(
    "text",
    [
        "to 1.0 T UW\ntwo T UW\ntoe 0.5 T OW\n",
        "to 1 T UW\ntwo 1e-05 T UW\ntoe .5 T OW\n",
        "to 1 T UW\ntwo T UW\ntoe 1 T OW\n",
        "to\t0.99\t0.1\t1.0\t1\tT UW\ntwo\tT UW\ntoe\t1\tT OW\n",
        "to 0.9 0.1 1.2 1.1 T UW\ntwo 1 0.2 2.5 0.9 T UW\ntoe 1 0.2 1 1 T OW\n",
        "TO [TO] 0.5 T UW\nTWO [] T UW\nTOE T OW\n",
        "to T UW # old\ntwo T UW # number, english\ntoe T OW\n",
        "to\tT UW\ntwo T UW\ntoe\tT OW\n",
        "sep=;\nword;probability;phones\nto;0,5;T UW\n;;\ntwo;1,0;T UW\ntoe;1;T OW;\n",
        "English pronunciations\n\nWord Phones\nto T UW\ntwo T UW\ntoe T OW\n",
        "# generated lexicon\nto T UW\n# too T UW\ntwo T UW\ntoe T OW\n",
    ],
)
def test_probabilities_and_prose_are_never_phones(text, saved):
    assert joined(read_lexicon(saved(text))) == {"to": "T UW", "two": "T UW", "toe": "T OW"}


@pytest.mark.parametrize(
    "entries",
    [
        {"#one": "wah n", "two": "t uw"},
        {"#metoo": "▁# me too", "#hashtag": "▁# hash tag", "me": "▁me"},
        {"#hash-mark": "HH AE1 M AA2 R K", ";semi": "S EH M IY", ",": "K AA"},
        {"1st": "1 s t", "10": "1 0", "at": "a t"},
        {"c#sharp": "c # sharp", "c": "c"},
        {"a": "1 5", "b": "1 7", "c": "2 1"},
        {"word": "word", "yes": "yes", "no": "no"},
        {"!sil": "SIL", "<noise>": "NOISE", "to": "T UW", "two": "T UW"},
        {"0.5": "0.5", "a": "a", "b": "b"},
    ],
)
@pytest.mark.parametrize("gap", [" ", "\t"])
def test_entries_that_look_like_something_else(entries, gap, saved):
    text = "".join(f"{word}{gap}{spelling}\n" for word, spelling in entries.items())
    assert joined(read_lexicon(saved(text))) == entries


def test_a_tab_after_the_word_makes_any_line_an_entry(saved):
    text = "uh\tschwa\n#\tSH AA R P\nto T UW\ntwo T UW\n"
    expected = {"uh": "schwa", "#": "SH AA R P", "to": "T UW", "two": "T UW"}
    assert joined(read_lexicon(saved(text))) == expected


def test_every_line_that_is_left_out_is_named(saved, caplog):
    text = "# my words\nword\tphones\nnew\tN UW\nnew york\tN UW Y AO R K\nyour\tY AO R\n"
    assert joined(read_lexicon(saved(text))) == {"new": "N UW", "your": "Y AO R"}
    assert "line 1 ('# my words') is a comment" in caplog.text
    assert "line 2 ('word\\tphones') is a heading" in caplog.text
    assert "line 4 ('new york\\tN UW Y AO R K') is left out" in caplog.text


def test_a_lexicon_is_normalised_as_transcripts_are(saved):
    file = saved("A. EY\nA AH\nMr. M IH S T ER\nX-RAY EH K S R EY\nÉ EY\n", encoding="cp1252")
    expected = {"a": "AH", "mr": "M IH S T ER", "é": "EY"}
    assert joined(read_lexicon(file, "cp1252", Normaliser.from_setting("all"))) == expected
    assert "Mr." in read_lexicon(file, "cp1252", Normaliser.from_setting("none"))


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("word\n▁the\ning\n", "word ▁the ing"),
        ("word 12\na 3\n", "word a"),
        ("token\na\nb\n", "a b"),
        ("call\nphone\nstop\n", "call phone stop"),
        ("# my tokens\n#\n##ing\n", "# ##ing"),
        ("<eps> 0\na 1\n#0 2\n#1 3\n", "<eps> a #0 #1"),
        ("<unk>\t0\n▁the\t-3.25\ns\t-4\n", "<unk> ▁the s"),
        ("a 9\nb\n<s> 1 #fairseq:overwrite\n", "a b <s>"),
        ("0 |\n1 a\n2 b\n", "| a b"),
        ('Our tokens\ntoken,count\n",",12\na,3\n', ", a"),
        ('{"b": 2, "|": 0,\n "a": 1}', "| a b"),
        ('["a", "b"]', "a b"),
        ("[UNK]\n{\n", "[UNK] {"),
    ],
)
def test_a_token_file_in_each_layout(text, tokens, saved):
    assert read_tokens(saved(text)) == [[token] for token in tokens.split()]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_lexicon, "a 0.5 a\nb b\n1st 1 s t\n", "line 3: 1 may be a token or a probability"),
        (read_lexicon, "a,0.5,AH\nb,n/a,B IY\n", "line 2: 'n/a' stands among probabilities"),
        (read_lexicon, 'a,AH\nb,"B\nIY"\nc,S IY\n', "line 2: its quotes do not pair up"),
        (read_lexicon, "B IY\tb\nS IY\tc\n", "line 1: the first column must be one word"),
        (read_lexicon, "a\tAH\n\tB IY\nc\tS IY\n", "line 2: the first column is empty"),
        (
            read_lexicon,
            "to T\tUW\ntwo T UW\ntoe T OW\n",
            "line 1: the first column must be one word",
        ),
        (read_lexicon, "English pronunciations\nto T UW\n", "line 1: this looks like a title"),
        (read_lexicon, "Our lexicon\nto\tT UW\ntwo\tT UW\n", "line 1: this looks like a title"),
        (
            read_lexicon,
            "to T UW\n#generated lexicon\n",
            "line 2: this looks like a title or a comment",
        ),
        (read_lexicon, "phones,word\nAH,a\n", "line 1: the first column must be the word"),
        (read_lexicon, "####\nto T UW\n", "line 1: a word needs its tokens"),
        (read_tokens, "Our tokens\na\nb\n", "line 1: this looks like a title"),
        (read_lexicon, '{"a": "AH"}', "is JSON"),
        (read_lexicon, "a " * 1001, "line 1: a line may have 2000 characters"),
        (read_tokens, "a 1\nb 2\nc many\n", "line 3: most lines have a token and a number"),
        (read_tokens, "a 1\n  2\nb 3\n", "line 2: a space cannot be a token"),
        (read_tokens, "count,token\n1,a\n", "line 1: the first column must be the word or token"),
        (read_tokens, '{"eng": {"a": 0}}', "no vocabulary"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_what_is_ambiguous_is_refused(read, text, message, saved):
    with pytest.raises(W2VError, match=message):
        read(saved(text))


def test_limits(saved, monkeypatch):
    with pytest.raises(W2VError, match="over 100,000 lines"):
        read_tokens(saved("a\n" * (MOST_TOKENS + 1)))
    with pytest.raises(W2VError, match="not valid JSON"):
        read_tokens(saved("[" * 100_000, "vocab.json"))
    monkeypatch.setattr(lexicon, "MOST_ENTRIES", 2)
    with pytest.raises(W2VError, match="over 2 lines"):
        read_lexicon(saved("a a\n" * 3))


@pytest.mark.optin
@pytest.mark.parametrize("setting", ["tokens", "lexicon"])
def test_a_huge_file_is_refused_under_a_cap_on_memory_and_time(setting, saved, spoken):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    file = saved("a a\n" * 50_000_000)
    done = run("check", f"data={spoken}", f"{setting}={file}", status=1, preexec_fn=cap)
    assert "lines, the limit for a" in done.stderr
