"""Writes docs/settings.md from the settings' own descriptions: python -m scripts.settings_page"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import w2v.models
import w2v.tasks  # noqa: F401 - they register themselves
from w2v.commands import COMMANDS
from w2v.config.composer import RUN_COMMANDS, run_schema
from w2v.data.sources.config import SourceConfig
from w2v.registry import MODELS, TASKS
from w2v.training.config import TrainConfig
from w2v.utils.settings import declarations

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"
Rows = dict[str, str]  # a table's lines, by key
_INTRODUCTION = """\
# Settings

Give any of these as `key=value`. A preset changes many defaults, so `w2v COMMAND --help` and
`--cfg job` show those of your own command. This page is generated, by
`python -m scripts.settings_page`.
"""


def _defaults(schema: type, prefix: str) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(schema):
        factory = field.default_factory
        if isinstance(factory, type) and dataclasses.is_dataclass(factory):
            yield from _defaults(factory, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, factory() if callable(factory) else field.default


def _rows(schema: type, prefix: str = "") -> Rows:
    declared = declarations(schema, prefix.rstrip("."))
    rows = {}
    for key, value in _defaults(schema, prefix):
        if declared[key].help and (prefix or not key.startswith(("model.", "task."))):
            default = value if isinstance(value, str) and value else json.dumps(value)
            meaning = declared[key].help.replace("<", "&lt;")
            cells = f"`{key}`", f"`{default.replace(', ', ',')}`", meaning
            rows[key] = "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
    return rows


def _section(title: str, text: str, rows: Rows, *shared: Rows) -> str:
    rest = [row for key, row in rows.items() if all(other.get(key) != row for other in shared)]
    table = ["| Key | Default | Meaning |", "| --- | --- | --- |", *rest] if rest else []
    return "\n\n".join(filter(None, [f"## {title}", text, "\n".join(table)])) + "\n"


def page() -> str:
    reading = _rows(SourceConfig)
    run = _rows(TrainConfig)
    probes = {
        f"{group}.{key}": row.replace("`", f"`{group}.", 1)
        for group in ("probe", "evaluate")
        for key, row in reading.items()
    }
    sections = [
        _INTRODUCTION,
        _section("Reading a corpus", "For every command that takes audio.", reading),
        _section("Runs", "For `train`, `finetune`, `check` and `doctor`.", run, reading, probes),
    ]
    for name, command in COMMANDS.items():
        schema = command.load().Config
        if name in ("train", "finetune"):
            schema = run_schema(schema, finetunes=name == "finetune")
        purpose = f"{command.purpose[0].upper()}{command.purpose[1:]}."
        shared = [reading, run] if name in RUN_COMMANDS else [reading]
        sections.append(_section(f"w2v {name}", purpose, _rows(schema), *shared))
    for registry in (TASKS, MODELS):
        earlier: dict[str, Rows] = {}
        for name, registration in registry.items():
            if registration.is_built_in:
                config = registration.config
                rows = _rows(config, f"{registry.kind}.")
                parent = next((n for n in earlier if issubclass(config, registry[n].config)), None)
                text = f"As `{parent}`, and:" if parent else ""
                shared = [earlier[parent]] if parent else []
                sections.append(_section(f"The {registry.kind} {name}", text, rows, *shared))
                earlier[name] = rows
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
