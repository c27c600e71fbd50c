import bz2
import codecs
import gzip
import io
import lzma
import subprocess
import sys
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_unicode_needs_no_setting_and_ignores_a_code_page(encoding, mark, tmp_path):
    for text in TEXTS:
        content = (mark + text).encode(encoding)
        assert lines(tmp_path, content) == text.splitlines()
        assert lines(tmp_path, gzip.compress(content), "cp1252") == text.splitlines()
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
    with pytest.raises(W2VError, match="line 2: text has no NUL"):
        lines(tmp_path, b"one w ah n\ntwo\0 t uw\n")
    with pytest.raises(W2VError, match="Check that it is whole"):
        lines(tmp_path, codecs.BOM_UTF16_LE + "one\n".encode("utf-16-le") * 99 + b"a")


def test_utf8_needs_no_detector(tmp_path):
    (tmp_path / "file").write_text("été\n", "utf-8-sig")
    script = (
        "import pathlib, sys; sys.modules['charset_normalizer'] = None\n"
        "from w2v.utils.lines import read_lines\n"
        "assert next(read_lines(pathlib.Path(sys.argv[1]))).text == '\\xe9t\\xe9'"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "file"], check=True)


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "a")
    return content.getvalue()


def test_files_that_are_not_text_are_named(tmp_path):
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.wav"))
    for content, message in [
        (tar.getvalue(), "a tar archive.*Unpack"),
        (gzip.compress(tar.getvalue()), "a tar archive"),
        (zipped("a.wav"), "a zip archive.*Unpack"),
        (zipped("[Content_Types].xml"), "an Excel workbook.*as CSV"),
        (lzma.compress(b"a.wav"), "xz"),
        (bz2.compress(b"a.wav"), "bzip2"),
    ]:
        with pytest.raises(W2VError, match=message):
            lines(tmp_path, content)
    with pytest.raises(W2VError, match=r"a Parquet file.*as CSV"):
        next(read_lines(shared("data/shards/hf-parquet/test-00000-of-00001.parquet")))


def test_gzip_that_expands_past_the_limit_is_refused_before_its_first_line(tmp_path):
    gigabyte = gzip.compress(b'{"audio_filepath": "a.wav"},\n' * 350_000, 1) * 100
    (tmp_path / "file").write_bytes(gigabyte)
    with pytest.raises(W2VError, match=r"over 120 times.*gunzip"):
        next(read_lines(tmp_path / "file"))
    ordinary = "".join(f"/corpus/of/{'long/' * 20}{n:08}.wav\n" for n in range(150_000))
    assert len(lines(tmp_path, gzip.compress(ordinary.encode(), 1))) == 150_000
