"""The guard that every output passes before any work."""

import contextlib
import functools
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from w2v.errors import W2VError, require
from w2v.utils.files import beside, write_error
from w2v.utils.locks import locked

Paths = Iterable[str | Path]

TORCH_EXTENSIONS = (".pt", ".pth", ".ckpt")
_DESCRIPTORS = re.compile(r"/proc/[^/]+/(task/[^/]+/)?fd")
_MOST_LINKS = 40  # as in Linux
# Each promises a format. Any other, such as .txt, .log or none, promises nothing.
_FORMATS = """
    json jsonl ndjson ctm stm srt vtt ass ttml textgrid eaf rttm csv tsv xls xlsx parquet
    yaml yml toml xml html htm pdf doc docx png jpg jpeg svg
    pt pth ckpt onnx safetensors gguf tflite pkl npy npz h5 hdf5 ark scp fst arpa
    gz bz2 xz zst zip tar tgz wav flac mp3 m4a aac ogg opus sph aiff wma webm mp4 mkv py
"""


@dataclass
class Output:
    """A file, or a folder of them."""

    path: Path
    holds: str  # what is written, in words
    extensions: Sequence[str] = ()  # those that name its format
    files: Iterable[Path] | None = None  # in a folder, those that may be replaced
    key: str = "out"  # the setting that names it
    advice: str = ""  # on the other formats that the command writes
    overwrite: bool = False  # the user lets it replace a file that w2v did not write


@contextlib.contextmanager
def guard(output: Output, inputs: Paths) -> Iterator[Callable[[Paths], None]]:
    """Refuse an output that misleads, cannot be written or would replace an input.

    A file stays locked during the block. A folder's writer locks it, as it knows who may share
    it. `inputs` is consumed only if there is something to replace. The block gets a function that
    checks further inputs, such as the audio that a scan finds.
    """
    path = output.path
    is_folder = output.files is not None
    if output.files is not None:
        output.files = list(output.files)
    _check_kind(output, is_folder)
    _check_inputs(output, inputs)
    if not path.is_dir():  # a folder that is there already promises nothing new
        _check_extension(output)
    _check_writable(path if is_folder else path.parent, path)
    with contextlib.nullcontext() if is_folder else locked(beside(path, "lock"), path, output.key):
        yield functools.partial(_check_inputs, output)


def _check_kind(output: Output, is_folder: bool) -> None:
    path = output.path
    given = f"{output.key}={path}"
    require(
        not re.match(r"(s3|gs|https?):/", str(path)),
        f"{output.key}= is a URL, and w2v writes only to disks. Give a path, and upload later.",
    )
    require(
        not _names_a_stream(path),
        f"{given} stands for an open stream. Give the name of a file, or leave {output.key}= out.",
    )
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        mode = None
    except OSError as error:
        raise write_error(path, error) from error
    if mode and stat.S_ISDIR(mode):
        require(is_folder, f"{given} is a folder. Give the name of a file.")
        return
    require(not (mode and is_folder), f"{given} is a file. Give the name of a folder.")
    require(
        not mode or stat.S_ISREG(mode), f"{given} is a pipe or a device. Give the name of a file."
    )


def _names_a_stream(path: Path) -> bool:
    """As /dev/stdout does, which looks like a file if the shell has redirected it to one."""
    for _ in range(_MOST_LINKS):
        if not os.path.islink(path):
            break
        if _DESCRIPTORS.fullmatch(os.path.realpath(path.parent)):
            return True
        path = path.parent / os.readlink(path)
    return False


def _check_extension(output: Output) -> None:
    given = f"{output.key}={output.path}"
    extension = output.path.suffix.lower()
    if extension[1:] in _FORMATS.split() and extension not in output.extensions:
        fix = f"End the name in {' or '.join(output.extensions)}."
        raise W2VError(
            f"{given} promises a {extension} file, and this writes {output.holds}. "
            f"{fix if output.extensions else 'Leave the extension out.'} {output.advice}".rstrip()
        )


def _check_inputs(output: Output, inputs: Iterable[str | Path]) -> None:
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


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The same for every name of a file, through symbolic and hard links."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _check_writable(folder: Path, path: Path) -> None:
    """In the nearest folder that exists, so that a refusal leaves none behind."""
    folder = folder.absolute()
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")  # a full disk still has room for an empty file
    except OSError as error:
        raise write_error(path, error) from error
