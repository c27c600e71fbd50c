"""What a command may write: never one of its inputs, and never a file that is not w2v's own.

A hidden ledger in each folder holds a seal for each file that w2v wrote there. A file that matches
none of its seals was written or edited by somebody else.
"""

import contextlib
import functools
import glob
import json
import os
import re
import stat
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from w2v.errors import W2VError, require
from w2v.utils.files import append_text, atomic_path, beside, whole_lines, write_error
from w2v.utils.locks import locked
from w2v.utils.places import file_stamp

Paths = Iterable[str | Path]

TORCH_EXTENSIONS = (".pt", ".pth", ".ckpt")
LEDGER = ".w2v-outputs"
# People choose a program by these extensions, so a file that has one must be in that format.
_KNOWN_EXTENSIONS = (
    ".json .jsonl .csv .tsv .ctm .srt .vtt .ass .textgrid .eaf .html .pdf .png "
    ".docx .xlsx .gz .zip .pt .onnx .safetensors .npy .h5"
)
_BYTES_AT_ONCE = 1 << 20


@dataclass
class Output:
    """A file, or a folder of them."""

    path: Path
    holds: str  # what is written, in words
    extensions: Sequence[str] = ()  # those that name its format
    files: Iterable[Path] | None = None  # in a folder, those that may be replaced; None for a file
    key: str = "out"  # the setting that names it
    overwrite: bool = False  # the user lets it replace a file that is not w2v's own

    def __post_init__(self) -> None:
        if self.files is not None:
            self.files = list(self.files)  # each check of inputs goes through them again

    @property
    def is_folder(self) -> bool:
        return self.files is not None


@contextlib.contextmanager
def guard(output: Output, inputs: Paths) -> Iterator[Callable[[Paths], None]]:
    """Check an output, and keep a file locked while the block writes it.

    The block gets a function that checks further inputs, such as the audio that a scan finds.
    A folder's writer does its own locking, because it knows who may share the folder.
    """
    path = output.path
    check_output(output, inputs)
    add_inputs = functools.partial(check_inputs, output)
    if output.is_folder:
        yield add_inputs
        return
    with (
        locked(beside(path, "lock"), path, output.key),
        replacing([path], output.overwrite, output.key),
    ):
        leftovers = glob.escape(beside(path, "").name) + "*.partial"  # of a job that was killed
        for partial in path.parent.glob(leftovers):
            partial.unlink(missing_ok=True)
        yield add_inputs


@contextlib.contextmanager
def replacing(files: list[Path], overwrite: bool, key: str = "out") -> Iterator[list[Path]]:
    """Refuse files that are not w2v's own, then seal and list those that the block writes."""
    check_replaceable(files, overwrite, key)
    stamps = {file: file_stamp(file) for file in files}
    written: list[Path] = []
    try:
        yield written
    finally:  # a command may write its output and then fail
        written += [file for file in files if file_stamp(file) not in (None, stamps[file])]
        for file in written:
            remember(file, seal_of(file))


def check_output(output: Output, inputs: Paths) -> None:
    """Refuse an output that cannot be written, would replace an input, or misleads by its name."""
    path = output.path
    _check_kind(output)
    _check_writable(path if output.is_folder else path.parent, path)
    check_inputs(output, inputs)
    if not path.is_dir():
        _check_extension(output)


def check_inputs(output: Output, inputs: Paths) -> None:
    """`inputs` may be slow to list, so it is consumed only if there is something to replace."""
    files = [output.path] if output.files is None else output.files
    replaced = {identity: file for file in files if (identity := _identity(file))}
    for path in inputs if replaced else ():
        if (identity := _identity(path)) in replaced:
            file = replaced[identity]
            what = "is" if file == output.path else f"holds {file}, which is"
            raise W2VError(
                f"{output.key}={output.path} {what} also an input ({path}), and would be lost. "
                f"Choose another {output.key}=."
            )


def check_replaceable(files: Iterable[Path], overwrite: bool, key: str = "out") -> None:
    """Refuse to replace a file unless the ledger beside it shows that it is as w2v wrote it."""
    ledger_of = functools.cache(_read_ledger)
    for file in () if overwrite else filter(has_contents, files):
        seals = ledger_of(file.parent)[file.name]
        if not any(is_intact(file, seal) for seal in reversed(seals)):
            raise not_replaceable(file, was_written=bool(seals), key=key)


def not_replaceable(file: Path, was_written: bool, key: str = "out") -> W2VError:
    problem = "is there already, and w2v has no record of writing it"
    if was_written:
        problem = "was edited or damaged after w2v wrote it"
    return W2VError(
        f"{file} {problem}. Move it away, choose another {key}=, or give overwrite=true to "
        "replace it."
    )


@contextlib.contextmanager
def output_path(path: Path, scratch: Path) -> Iterator[Path]:
    """As `atomic_path`. The ledger is written first, so that a kill leaves no unknown file."""
    with atomic_path(path, via=scratch) as partial:
        yield partial
        remember(path, seal_of(partial))


def remember(path: Path, seal: str) -> None:
    # The line break comes first too, to end any line that a kill cut short.
    append_text(path.parent / LEDGER, f"\n{json.dumps([path.name, seal])}\n")


def seal_of(path: Path) -> str:
    """What `is_intact` needs to tell whether the file has changed since."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{_checksum(path)}"


def is_intact(path: Path, seal: str) -> bool:
    """The file is read only if its time has changed and its size has not, as after a copy."""
    try:
        size, modified, checksum = map(int, seal.split(":"))
        status = path.stat()
        if status.st_size != size:
            return False
        return status.st_mtime_ns == modified or _checksum(path) == checksum
    except (OSError, ValueError):
        return False


def has_contents(path: Path) -> bool:
    """An empty file, as a power cut or `mktemp` leaves, counts as absent."""
    try:
        return path.stat().st_size > 0
    except OSError:
        return False


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(_BYTES_AT_ONCE):
            checksum = zlib.crc32(data, checksum)
    return checksum


def _read_ledger(folder: Path) -> dict[str, list[str]]:
    seals = defaultdict(list)
    for line in whole_lines(folder / LEDGER):
        with contextlib.suppress(ValueError, TypeError):
            name, seal = json.loads(line)
            seals[name].append(seal)
    return seals


def _check_kind(output: Output) -> None:
    path = output.path
    given = f"{output.key}={path}"
    require(
        not re.match(r"(s3|gs|https?):/", str(path)),
        f"{output.key}= is a URL, and w2v writes only to disks. Give a path, and upload later.",
    )
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    except OSError as error:
        raise write_error(path, error) from error
    if stat.S_ISDIR(mode):
        require(output.is_folder, f"{given} is a folder. Give the name of a file.")
        return
    require(not output.is_folder, f"{given} is a file. Give the name of a folder.")
    require(stat.S_ISREG(mode), f"{given} is a pipe or a device. Give the name of a file.")
    # Writing would replace the link itself, which may be the system's, as /dev/stdout is.
    require(not path.is_symlink(), f"{given} is a symbolic link. Give the file's own name.")


def _check_extension(output: Output) -> None:
    extension = output.path.suffix.lower()
    if extension in _KNOWN_EXTENSIONS.split() and extension not in output.extensions:
        fix = "Leave the extension out."
        if output.extensions:
            fix = f"End the name in {' or '.join(output.extensions)}."
        raise W2VError(
            f"{output.key}={output.path} promises a {extension} file, and this writes "
            f"{output.holds}. {fix}"
        )


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The same for every name of a file, through symbolic and hard links."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _check_writable(folder: Path, path: Path) -> None:
    """This tries the nearest folder that exists, so that a refusal leaves no new one behind."""
    folder = folder.absolute()
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")  # a full disk still has room for an empty file
    except OSError as error:
        raise write_error(path, error) from error
