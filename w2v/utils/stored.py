"""The container of checkpoints and corpus indexes: tensors and plain values, with a version."""

import contextlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from w2v.errors import W2VError, require

_MOST_INFLATION = 20  # torch does not compress, and weights that others zip shrink by a tenth


class DamagedFile(W2VError):
    """The bytes are not the ones that were written."""


def write_stored(file: IO[bytes], kind: str, version: int, contents: dict[str, Any]) -> None:
    torch_save({"format": kind, "version": version, **contents}, file)


def torch_save(contents: dict[str, Any], file: IO[bytes]) -> None:
    """`torch.save`, with the system's own error if the disk is full."""
    try:
        torch.save(contents, file)
    except RuntimeError as error:  # closing the archive fails next, and gives no cause
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def zip_members(path: Path) -> list[zipfile.ZipInfo]:
    """The members of a file that torch.save wrote. Raises if they would unpack to far more."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if sum(member.file_size for member in members) > _MOST_INFLATION * path.stat().st_size:
        raise zipfile.BadZipFile(f"it would unpack to over {_MOST_INFLATION} times its size")
    return members


def verify_stored(path: Path) -> None:
    """Raises DamagedFile for a wrong checksum. torch writes checksums, but never checks them."""
    with _reporting_damage(path):
        zip_members(path)
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {member}")


def read_stored(path: Path, kind: str, version: int, verify: bool = True) -> dict[str, Any]:
    """Tensors are mapped, not read, so ranks share them and unused ones cost nothing."""
    if verify:
        verify_stored(path)
    with _reporting_damage(path):
        zip_members(path)
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    require(
        isinstance(contents, dict) and contents.get("format") == kind, f"{path} is not a {kind}."
    )
    if type(contents.get("version")) is not int:
        raise DamagedFile(f"{path} is damaged (it has no version). Use another copy of it.")
    require(
        contents["version"] <= version,
        f"{path} has format version {contents['version']}, and this w2v reads up to {version}. "
        "Upgrade w2v.",
    )
    return contents


def read_description(path: Path, kind: str, version: int) -> dict[str, Any] | None:
    """The JSON file that says what its folder holds. None unless it is w2v's, and of this kind."""
    try:
        description = json.loads(path.read_text(encoding="utf-8"))
        if description["format"] != kind:
            return None
        is_readable = description["version"] <= version
    except (OSError, ValueError, KeyError, TypeError):
        return None
    require(is_readable, f"{path.parent} is from a newer w2v. Upgrade w2v.")
    return description


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise W2VError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except Exception as error:  # damage can surface as nearly any type
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise DamagedFile(f"{path} is damaged ({cause}). Use another copy of it.") from error
