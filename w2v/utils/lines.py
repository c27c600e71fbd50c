"""Lines and numbers of a list, however an editor or a spreadsheet saved them."""

import codecs
import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from w2v.errors import W2VError

LONGEST_LINE = 1 << 26  # characters; a JSON array may be one line
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff\0]")


class Line(NamedTuple):
    file: Path
    number: int
    text: str

    def error(self, problem: str) -> W2VError:
        shown = self.text if len(self.text) <= 100 else self.text[:100] + "..."
        return W2VError(f"{self.file}, line {self.number}: {problem}. The line reads: {shown!r}")

    def seconds(self, value: object, name: str, decimal_comma: bool = False) -> float:
        """A time of 0 or more. `decimal_comma` says that 1,234 cannot mean over a thousand."""
        text = str(value).strip()
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) and not decimal_comma:
            raise self.error(f"{name} {text} is ambiguous; write it with a decimal point")
        try:
            number = float(text.replace(",", "."))
        except ValueError:
            number = math.nan
        if not 0 <= number < 1e9:
            raise self.error(f"{name} must be a plain number of seconds, 0 or more, not {text!r}")
        return number


def read_lines(file: Path, keep_blank: bool = False) -> Iterator[Line]:
    """The lines of a text file, gzipped or not, without their endings."""
    try:
        with _open_bytes(file) as raw:
            encoding = _encoding(raw.read(256))
            raw.seek(0)
            stream = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            for number, text in enumerate(iter(lambda: stream.readline(LONGEST_LINE), ""), 1):
                # Joining files leaves a byte-order mark at the start of each.
                line = Line(file, number, text.rstrip("\n\x1a").lstrip("\ufeff"))
                if _UNDECODED.search(text):
                    raise line.error("this is not UTF-8 or UTF-16 text; save the list as UTF-8")
                if len(text) == LONGEST_LINE:
                    raise line.error(f"a line may have {LONGEST_LINE} characters; split it up")
                if keep_blank or line.text.strip():
                    yield line
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise W2VError(f"Cannot read {file}: {cause}. Check that it is whole.") from error


def content_lines(file: Path) -> Iterator[Line]:
    """Without blank lines and # comments."""
    return (line for line in read_lines(file) if not is_comment(line))


def is_comment(line: Line) -> bool:
    """A file name may start with #, so a line that names audio and has no space after # is kept."""
    text = line.text.lstrip()
    return text.startswith("#") and not re.match(
        r"#[^\s#].*\.(wav|flac|mp3|ogg|opus)\b", text, re.I
    )


def id_from_path(path: str, offset: float | None = None) -> str:
    """The id of a row that has none: its path as listed, without the extension."""
    stem = os.path.splitext(path.replace("\\", "/"))[0].removeprefix("./")
    return stem if offset is None else f"{stem}-{round(offset * 1000):08d}"


def unquote(text: str) -> str:
    """Undo the quoting of a spreadsheet or of "Copy as path", and leave other quotes alone."""
    text = text.strip()
    quoted = text.startswith('"') and re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return quoted[1].replace('""', '"') if quoted else text


def _open_bytes(file: Path) -> IO[bytes]:
    with file.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
    return gzip.open(file) if zipped else file.open("rb")  # type: ignore[return-value]


def _encoding(start: bytes) -> str:
    for bom, encoding in _BOMS.items():
        if start.startswith(bom):
            return encoding
    for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if high_bytes.count(0) > 0.7 * len(high_bytes):
            return encoding
    return "utf-8"
