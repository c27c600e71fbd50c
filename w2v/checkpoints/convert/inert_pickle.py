"""Reading another toolkit's torch file without running any of its pickled code.

torch's own restricted loader refuses a file that names an unknown class. Here every name but the
few that rebuild tensors and dicts becomes a placeholder, which only remembers what it was given.
"""

import collections
import itertools
import pickle
import types
import zipfile
from pathlib import Path
from typing import Any

import torch

from w2v.utils.stored import zip_members

_MOST_VALUES = 1_000_000  # in a checkpoint's options

_ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
}


class Placeholder:
    """Stands in for any class or function, and for whatever calling it would have returned."""

    def __new__(cls, *arguments: Any, **_: Any) -> "Placeholder":
        self = super().__new__(cls)
        self.arguments = arguments
        self.state = None
        self.items = {}
        return self

    def __call__(self, *arguments: Any, **_: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    arguments: tuple
    state: Any
    items: dict


class _Unpickler(pickle._Unpickler):
    """Python's own. The one in C fills as much memory as one damaged index asks for."""

    def find_class(self, module: str, name: str) -> Any:
        # A new class or function each time, so that a pickle cannot alter a shared one.
        if allowed := _ALLOWED.get((module, name)):
            return lambda *arguments: allowed(*arguments)
        return type("Placeholder", (Placeholder,), {})


def load_inert(path: Path) -> Any:
    module = types.ModuleType("inert_pickle")
    vars(module).update(Unpickler=_Unpickler, load=lambda file, **kw: _Unpickler(file, **kw).load())
    with path.open("rb") as file:
        start = file.read(4)
    # torch has two more loaders, for tar files and TorchScript, which would go around ours.
    members = zip_members(path) if start == b"PK\3\4" else []
    is_torchscript = any(member.filename.lower().endswith("constants.pkl") for member in members)
    if is_torchscript or not (members or start.startswith(b"\x80")):
        raise pickle.UnpicklingError("not a file that torch.save wrote")
    mappable = bool(members) and all(m.compress_type == zipfile.ZIP_STORED for m in members)
    return torch.load(path, "cpu", pickle_module=module, weights_only=False, mmap=mappable)


def plain(options: Any) -> Any:
    """Turn placeholders for argparse, omegaconf and enum objects into plain values."""
    visits = itertools.count()  # a small pickle can name one list many times, level upon level

    def convert(value: Any) -> Any:
        if next(visits) > _MOST_VALUES:
            raise ValueError(f"its options have over {_MOST_VALUES:,} values")
        if isinstance(value, Placeholder):
            state = value.state
            if not isinstance(state, dict):
                return convert(value.arguments[0]) if len(value.arguments) == 1 else None
            return convert(state.get("_content", state.get("_val", state)))
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        return value

    return convert(options)
