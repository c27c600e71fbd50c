"""w2v's own checkpoints: what one holds, under the keys that it is stored with."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from torch import Tensor

from w2v.errors import require
from w2v.migrations import migrate_checkpoint
from w2v.registry import MODELS, TASKS
from w2v.utils.stored import DamagedFile, read_stored, write_stored

FORMAT = "w2v checkpoint"
VERSION = 4
FROZEN_FORMAT = "w2v frozen weights"
FROZEN_FILE = "encoder.pt"  # beside the checkpoints that refer to it


@dataclass
class Checkpoint:
    """Tensors and plain values. One from `w2v.save` has the defaults from `update` on."""

    config: dict[str, Any]  # every setting; at least those of `model` and `task`
    weights: dict[str, Tensor]  # the task's, with the encoder's under "model."
    vocabulary: dict[str, Any] = field(default_factory=dict)
    plugins: dict[str, str] = field(default_factory=dict)  # the modules of an outside task or model
    update: int = 0
    optimizer: dict[str, Any] | None = None
    loss_scale: dict[str, Any] | None = None
    best_loss: float = math.inf  # the lowest selection score so far
    monitor: dict[str, Any] | None = None  # what is summed for the next row of metrics
    corpus: dict[str, str] = field(default_factory=dict)  # each index's digest
    # The `keys` that were left to their `presets`, and the `model` preset if w2v chose it.
    defaults: dict[str, Any] = field(default_factory=dict)
    trusts_index: bool = False  # a resume keeps the stored index and vocabulary, unchecked
    unused_weights: dict[str, Tensor] = field(
        default_factory=dict
    )  # heads that only `init_from` takes
    ranking: dict[str, Any] = field(default_factory=dict)  # of the validations so far
    validation: dict[str, Any] = field(default_factory=dict)  # `Task.take_outputs` of `weights`
    frozen_id: str | None = None  # of the FROZEN_FILE that holds the weights which this one lacks
    finished: bool = False  # the run ended here
    stands_for_best: bool = False  # once finished, its folder means best.pt

    def write(self, file: IO[bytes]) -> None:
        write_stored(file, FORMAT, VERSION, vars(self))

    @classmethod
    def read(cls, path: Path, verify: bool = True) -> "Checkpoint":
        """With any frozen weights that it refers to."""
        checkpoint = cls.read_alone(path, verify)
        if checkpoint.frozen_id:
            file = path.resolve().with_name(FROZEN_FILE)
            frozen = read_stored(file, FROZEN_FORMAT, 1, verify) if file.is_file() else {}
            require(
                frozen.get("id") == checkpoint.frozen_id,
                f"{path} is from an unfinished run, and needs that run's {FROZEN_FILE} beside it. "
                "Copy that too, or let the run end: best.pt and last.pt then stand alone.",
            )
            checkpoint.weights = frozen["weights"] | checkpoint.weights
        return checkpoint

    @classmethod
    def read_alone(cls, path: Path, verify: bool = True) -> "Checkpoint":
        contents = read_stored(path, FORMAT, VERSION, verify)
        try:
            contents = migrate_checkpoint(contents)
            return cls(**{k: v for k, v in contents.items() if k not in ("format", "version")})
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise DamagedFile(
                f"{path} lacks parts of a checkpoint ({error!r}). Use another copy of it."
            ) from error

    def check_resumable(self, path: Path) -> None:
        require(
            self.optimizer is not None,
            f"{path} holds a model, but no run to resume. Start from it with init_from=, in "
            "another run_dir.",
        )


def plugin_modules(config: dict[str, Any]) -> dict[str, str]:
    """Where an outside task or encoder is defined, so that an error can name it."""
    found = {r.kind: r.get(config[r.kind].get("name")) for r in (TASKS, MODELS)}
    return {kind: r.module.__module__ for kind, r in found.items() if r and not r.is_built_in}
