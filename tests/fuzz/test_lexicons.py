"""Damaged lexicons, token files, language models and hotwords: only a W2VError may escape.

W2V_FUZZ_SECONDS is the time for all the readers together, and W2V_FUZZ_SEED starts another series.
"""

import contextlib
import gzip
import itertools
import logging
import os
import random
import time

import numpy as np
import pytest

from w2v.data.utterance import Utterance
from w2v.decoding.beam_search import BeamSearch
from w2v.decoding.chain import ChainUnits
from w2v.decoding.chain_search import ChainSearch
from w2v.decoding.search import SearchOptions
from w2v.errors import W2VError
from w2v.text.lexicon import read_lexicon, read_tokens
from w2v.text.normalise import Normaliser
from w2v.text.tokens import Tokens
from w2v.text.transcripts import TranscriptStats

STATS = TranscriptStats.of([Utterance("u", "", "to a café")])
TOKENS = Tokens.build(STATS, None, {}, "|", "", 0)
UNITS = ChainUnits.build(STATS, {}, 2, None)
LEXICONS = [
    "to\tt o |\na\ta |\ncafé\tc a f é |\n",
    ";;; notes\nA  AH\nA(2)  EY # name\n#TO  T UW\nTO  T UW\nCAFÉ  K AE F EY\n",
    "to 1.0 0.2 1 1 t o\na 1e-05 a\nnew york\tn y\ncafé [café] c a f é\n",
    '# words\nWord;Probability;Phones\n"to";0,5;"t o"\na;1;a\n',
]
TOKEN_FILES = [
    "# tokens\n|\na A\nt\no\n",
    "| 90\na 5\nt 4 #fairseq:overwrite\no 1\n",
    'token,count\n|,9\n",",2\na,1\n',
    '{"|": 0,\n"a": 1, "t": 2, "o": 3, "<pad>": 4}\n',
]
MODELS = [
    "\\data\\\nngram 1=6\nngram 2=3\nngram 3=1\n\n\\1-grams:\n-2\t<unk>\n-99\t<s>\t-0.4\n-1\t</s>\n"
    "-1\tto\t-0.3\n-1\ta\t-0.2\n-1\tCAFÉ\n\n\\2-grams:\n-0.2\tto a\t-0.1\n-0.3\ta CAFÉ\n"
    "-0.5\t<s> to\n\n\\3-grams:\n-0.1\tto a CAFÉ\n\n\\end\\\n",
    "To a café.\nA café, <s> to\n",
]
HOTWORDS = ["# names\nCafé\nto a\t2.5\n", '"to a";0,5\ncafé;\n']
PIECES = [*' \t\n\r\0",;#|{}[]()\\-.01İ\u00a0\u00ad\u0301\u2028\ufeff²', "\\end\\", "\\2-grams:"]
PIECES += [
    "nan",
    "inf",
    "-inf",
    "1e999",
    "9" * 30,
    "<s>",
    "</s>",
    "<unk>",
    "<blank>",
    "word",
    "a" * 300,
]


def damaged(text, rng):
    for _ in range(rng.randint(1, 5)):
        at, lines = rng.randrange(len(text) + 1), text.splitlines(keepends=True) or [""]
        line, other = rng.choices(lines, k=2)
        text = rng.choice(
            [
                text[:at] + rng.choice(PIECES) + text[at + rng.choice([0, 0, 1, 3]) :],
                text[:at] + text[at + rng.randint(1, 8) :],
                text.replace(rng.choice(text.split() or [" "]), rng.choice(PIECES), 1),
                text.replace(line, rng.choice(["", other, line + other]), 1),
            ]
        )
    data = text.encode(rng.choice(["utf-8"] * 8 + ["utf-16", "cp1252"]), "replace")
    data = gzip.compress(data, mtime=0) if rng.random() < 0.1 else data
    if rng.random() < 0.1:
        at = rng.randrange(len(data) + 1)
        data = data[:at] + rng.choice([b"", rng.randbytes(2) + data[at:]])
    return data


def decode(kind, model, outputs, *arguments):
    with contextlib.suppress(W2VError):
        kind(model, *arguments)(np.random.default_rng(0).normal(size=(12, outputs)), 1.0, 0.0)


def search(**files):
    decode(BeamSearch, TOKENS, len(TOKENS.names), SearchOptions(beam=5, **files))
    decode(ChainSearch, UNITS, UNITS.pdf_count, SearchOptions(beam=5, **files))


def use_lexicon(file, encoding, rng):
    lexicon = read_lexicon(file, encoding, Normaliser.from_setting(rng.choice(["case", "all"])))
    search(lexicon=file, encoding=encoding)
    ChainUnits.build(STATS, lexicon, 2, None)
    Tokens.build(STATS, None, lexicon, "|", "", 1).mismatches(STATS)


def use_tokens(file, encoding, rng):
    listed = read_tokens(file, encoding)
    assert Normaliser().keeping(row[0] for row in listed)("0") == "0"
    Tokens.build(STATS, listed, {}, "|", "", 0).mismatches(STATS)


def use_model(file, encoding, rng):
    search(lm=file, encoding=encoding)


def use_hotwords(file, encoding, rng):
    search(hotwords=file, encoding=encoding)


@pytest.mark.optin
def test_only_a_w2v_error_escapes(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("W2V_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.ERROR, "w2v")
    deadline = time.monotonic() + float(os.environ.get("W2V_FUZZ_SECONDS", 600))
    readers = [(use_lexicon, LEXICONS), (use_tokens, TOKEN_FILES), (use_model, MODELS)]
    readers.append((use_hotwords, HOTWORDS))
    file = tmp_path / "input"
    for seed in itertools.count(int(os.environ.get("W2V_FUZZ_SEED", 0))):
        rng = random.Random(seed)
        use, samples = rng.choice(readers)
        file.write_bytes(damaged(rng.choice(samples), rng))
        try:
            use(str(file), rng.choice([None, None, "cp1252"]), rng)
        except W2VError:
            pass
        except Exception as error:
            raise AssertionError(f"W2V_FUZZ_SEED={seed} gave {file.read_bytes()!r}") from error
        if time.monotonic() > deadline:
            print(f"The last seed was {seed}.")
            return
