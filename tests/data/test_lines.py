import bz2
import codecs
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

from tests.helpers import shared
from w2v.errors import W2VError
from w2v.utils.lines import read_lines

TEXTS = [
    "a.wav\n",
    "a.wav",
    "|\n<s>\n</s>\n'\n▁a 1\n#@$%^&*(){}\n",
    "path\ttext\n" + "clips/a.wav\t你好世界\n" * 50,
    "path,text\n" + "clips/0001.wav,Привет мир\n" * 50,
    *(f"{'x' * shift}\n" + "clips/0001.wav,😀😀😀\n" * 50 for shift in range(1, 24)),
]


def lines(tmp_path, content, encoding=None):
    (tmp_path / "file").write_bytes(content)
    return [line.text for line in read_lines(tmp_path / "file", encoding=encoding)]


WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize(
    ("encoding", "mark"), [("utf-8", ""), *((name, "\ufeff") for name in ["utf-8", *WIDE])]
)
def test_unicode_needs_no_setting_and_ignores_a_code_page(encoding, mark, tmp_path):
    for text in TEXTS:
        content = (mark + text).encode(encoding)
        assert lines(tmp_path, content) == text.splitlines()
        assert lines(tmp_path, gzip.compress(content), "cp1252") == text.splitlines()
        assert lines(tmp_path, content, "gb18030") == text.splitlines()
    joined = (mark + TEXTS[3]).encode(encoding) * 2
    assert lines(tmp_path, joined) == TEXTS[3].splitlines() * 2


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "été"), ("cp1251", "привет"), ("gb18030", "你好世界"), ("shift_jis", "表示")],
)
def test_a_code_page_is_named_and_never_guessed(encoding, word, tmp_path):
    content = ("plain\n" * 5000 + word).encode(encoding)
    with pytest.raises(W2VError, match=r"line 5001: this is not UTF-8.*encoding="):
        lines(tmp_path, content)
    assert lines(tmp_path, content, encoding)[-1] == word


def test_wrong_encodings_and_damage_are_refused(tmp_path):
    for name in ("klingon", "hex"):
        with pytest.raises(W2VError, match=f"encoding={name} is unknown"):
            lines(tmp_path, b"a", name)
    with pytest.raises(W2VError, match="line 2: this is not CP1252"):
        lines(tmp_path, b"a\n\x81", "cp1252")
    with pytest.raises(W2VError, match="line 2: this is not UTF-8 text"):
        lines(tmp_path, b"one w ah n\ntwo\0 t uw\n")
    with pytest.raises(W2VError, match="Check that it is whole"):
        lines(tmp_path, codecs.BOM_UTF16_LE + "one\n".encode("utf-16-le") * 99 + b"a")


@pytest.mark.parametrize("encoding", WIDE)
def test_wide_text_without_a_mark_must_be_named(encoding, tmp_path):
    for text in TEXTS[3:6]:
        with pytest.raises(W2VError, match=r"line 1: this is not UTF-8.*encoding="):
            lines(tmp_path, text.encode(encoding))
        assert lines(tmp_path, text.encode(encoding), encoding) == text.splitlines()


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_a_file_longer_than_the_sample_is_still_unicode(encoding, tmp_path, monkeypatch):
    for sample_bytes in range(40, 80):
        monkeypatch.setattr("w2v.utils.lines._SAMPLE_BYTES", sample_bytes)
        content = f"\ufeff{TEXTS[3]}".encode(encoding)
        assert lines(tmp_path, content, "cp1252") == TEXTS[3].splitlines()


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "a")
    return content.getvalue()


def test_files_that_are_not_text_get_advice(tmp_path):
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.wav"))
    archives = [tar.getvalue(), gzip.compress(tar.getvalue()), zipped("[Content_Types].xml")]
    advice = r"line 1: this is not UTF-8 text.*workbook or a Parquet table as CSV.*unpack"
    for content in [*archives, lzma.compress(b"a.wav"), bz2.compress(b"a.wav")]:
        with pytest.raises(W2VError, match=advice):
            lines(tmp_path, content)
    with pytest.raises(W2VError, match=advice):
        next(read_lines(shared("data/shards/hf-parquet/test-00000-of-00001.parquet")))


def test_gzip_that_expands_past_the_limit_is_refused_early(tmp_path):
    gigabyte = gzip.compress((b"a" * 999 + b"\n") * 10_000, 1) * 100
    (tmp_path / "file").write_bytes(gigabyte)
    with pytest.raises(W2VError, match=r"over 120 times.*gunzip"):
        for line in read_lines(tmp_path / "file"):
            assert line.number < 100_000
    ordinary = "".join(f"/corpus/of/{'long/' * 20}{n:08}.wav\n" for n in range(150_000))
    assert len(lines(tmp_path, gzip.compress(ordinary.encode(), 1))) == 150_000
