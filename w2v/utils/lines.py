"""Lines and numbers of a list, however an editor or a spreadsheet saved them."""

import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from w2v.errors import W2VError
from w2v.utils.log import without_credentials
from w2v.utils.places import Place

LONGEST_LINE = 1 << 26  # characters; a JSON array may be one line
LARGEST_EXPANSION = 120  # of gzip; a very regular Lhotse list gives 70, and one row repeated 160
_ANY_EXPANSION = 1 << 23  # up to this many characters, the ratio does not matter
_SAMPLE_BYTES = 1 << 24  # a file's encoding is judged by its start, so that it can be streamed
_GZIP = b"\x1f\x8b"
_NOT_TEXT = (
    "this is not {} text, as it has the byte {:#04x}. Save the file as UTF-8, or name its code "
    "page, as in encoding=cp1252. Save a workbook or a Parquet table as CSV, and unpack an "
    "archive"
)
_CLOCK = re.compile(r"(?:(\d{1,4}):(?=[0-5]\d:))?(\d{1,4}):([0-5]\d(?:[.,]\d{1,9})?)")
# ISO 2022 is valid UTF-8, and only its escapes give it away.
_STRAY_BYTE = re.compile("[\0\udc80-\udcff]|\x1b[$(]")


class Line(NamedTuple):
    file: Place
    number: int
    text: str
    unit: str = "line"  # what `number` counts, which is items in a JSON array

    def error(self, problem: str) -> W2VError:
        text = without_credentials(self.text[:10_000])
        shown = text if len(text) <= 100 else text[:100] + "..."
        problem = without_credentials(problem)
        place = f"{self.file}, {self.unit} {self.number}"
        return W2VError(f"{place}: {problem}. The {self.unit} reads: {shown!r}")

    def seconds(self, value: object, name: str, decimal_comma: bool = False) -> float:
        """A time of 0 or more. `decimal_comma` says that 1,234 cannot mean over a thousand."""
        text = str(value).strip()
        if clock := _CLOCK.fullmatch(text):
            hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups("0"))
            return 3600 * hours + 60 * minutes + seconds
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) and not decimal_comma:
            raise self.error(f"{name} {text} is ambiguous; write it with a decimal point")
        try:
            number = float(text.replace(",", "."))
        except ValueError:
            number = math.nan
        if not 0 <= number < 1e9:
            raise self.error(f"{name} must be a plain number of seconds, 0 or more, not {text!r}")
        return number

    def amount(self, text: str, name: str, unit: str) -> float:
        """A count of milliseconds or samples. 1,234 is refused, as it has two readings."""
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
            raise self.error(f"{name} {text} is ambiguous; write {unit} as whole numbers")
        if not re.fullmatch(r"\d{1,12}([.,]\d*)?", text):
            raise self.error(f"{name} must be a plain number of {unit}, 0 or more, not {text!r}")
        return float(text.replace(",", "."))


def read_lines(
    file: Place, keep_blank: bool = False, encoding: str | None = None
) -> Iterator[Line]:
    """The lines of a text file, gzipped or not, without their endings.

    `encoding` is that of a file that is not in Unicode, so one setting serves a mix of files.
    """
    check_encoding(encoding)
    try:
        with file.open("rb") as stored:
            is_gzip = stored.read(2) == _GZIP
            stored.seek(0)
            raw: Any = gzip.GzipFile(fileobj=stored, mode="rb") if is_gzip else stored
            stream = _as_text(raw, encoding)
            characters = 0
            for number, text in enumerate(iter(lambda: stream.readline(LONGEST_LINE), ""), 1):
                # Joining files leaves a byte-order mark at the start of each.
                line = Line(file, number, text.rstrip("\n\x1a").lstrip("\ufeff"))
                if stray := _STRAY_BYTE.search(text):
                    name = stream.encoding.upper().replace("_", "-")
                    raise line.error(_NOT_TEXT.format(name, ord(stray[0][0]) % 256))
                if len(text) == LONGEST_LINE:
                    raise line.error(f"a line may have {LONGEST_LINE} characters; split it up")
                characters += len(text)
                if is_gzip and characters > _ANY_EXPANSION:
                    _check_expansion(file, characters / stored.tell())
                if keep_blank or line.text.strip():
                    yield line
    except UnicodeError as error:
        raise W2VError(
            f"Cannot read {file}: {error}. Check that it is whole, and save it as UTF-8 or give "
            "its encoding=."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise W2VError(f"Cannot read {file}: {cause}. Check that it is whole.") from error


def content_lines(file: Place) -> Iterator[Line]:
    """The lines that are neither blank nor # comments."""
    return (line for line in read_lines(file) if not is_comment(line))


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise W2VError(
            f"encoding={encoding} is unknown. Give Python's name for it, such as cp1252, latin-1, "
            "gb18030 or shift_jis."
        ) from error


def is_comment(line: Line) -> bool:
    """A file's name may start with #, so a line that names a file with no space after # is none."""
    text = line.text.lstrip()
    return text.startswith("#") and not re.match(r"#[^\s#].*\.[a-z]\w{1,4}\b", text, re.I)


def id_from_path(path: str) -> str:
    """The id of a row that has none: its path as listed, without the extension."""
    return os.path.splitext(path.replace("\\", "/"))[0].removeprefix("./")


def start_suffix(seconds: float) -> str:
    """What tells a segment's id from those of the others in its recording."""
    return f"-{round(seconds * 1000):08d}"


def unquote(text: str) -> str:
    """Undo the quoting of a spreadsheet or of "Copy as path", and leave other quotes alone."""
    text = text.strip()
    quoted = text.startswith('"') and re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return quoted[1].replace('""', '"') if quoted else text


def _as_text(raw: IO[bytes], encoding: str | None) -> io.TextIOWrapper:
    """Code pages are never guessed, because a wrong guess reads as text."""
    from charset_normalizer import from_bytes  # it takes 60 ms to import

    sample = raw.read(_SAMPLE_BYTES) + raw.readline(LONGEST_LINE)
    sample += bytes(-len(sample) % 4)  # in UTF-16 and UTF-32, these zeros end the last line break
    raw.seek(0)
    named = encoding or "utf_8"
    unicode_forms = ["utf_8", "utf_16", "utf_32", named if "utf" in named.lower() else "utf_8"]
    # A token file looks like noise, so there is no threshold for that.
    match = from_bytes(
        sample, cp_isolation=unicode_forms, threshold=math.inf, preemptive_behaviour=False
    ).best()
    return io.TextIOWrapper(raw, match.encoding if match else named, errors="surrogateescape")


def _check_expansion(file: Place, ratio: float) -> None:
    """Stops a small file from filling the memory."""
    if ratio > LARGEST_EXPANSION:
        raise W2VError(
            f"{file} expands to over {LARGEST_EXPANSION} times its size, which is the limit for "
            "gzip. If it is meant to, unpack it with gunzip and give that."
        )
