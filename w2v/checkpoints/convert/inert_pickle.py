"""Reading another toolkit's torch file without running any of its pickled code.

torch's own restricted loader refuses a file that names an unknown class. Here every name but the
few that rebuild tensors and dicts becomes a placeholder, which only remembers what it was given.
"""

import collections
import pickle
import types
import zipfile
from pathlib import Path
from typing import Any

import torch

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


class _Unpickler(pickle.Unpickler):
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
    if not start.startswith((b"PK\3\4", b"\x80")) or _is_torchscript(path):
        raise pickle.UnpicklingError("not a file that torch.save wrote")
    return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)


def plain(value: Any) -> Any:
    """Turn placeholders for argparse, omegaconf and enum objects into plain values."""
    if isinstance(value, Placeholder):
        state = value.state
        if not isinstance(state, dict):
            return plain(value.arguments[0]) if len(value.arguments) == 1 else None
        return plain(state.get("_content", state.get("_val", state)))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.lower().endswith("constants.pkl") for name in archive.namelist())
