"""`w2v COMMAND --help`: each setting with its value and its one line."""

import json
import textwrap
from typing import Any

from omegaconf import DictConfig, OmegaConf

from w2v.config.composer import Composer
from w2v.registry import MODELS, TASKS
from w2v.utils.settings import declarations, flatten

_WIDTH = 100
_KEY_WIDTH = 36
_FOOTER = """\
Set any of these as key=value. `--cfg job` prints the result, `--multirun` sweeps key=a,b,
`--config-dir DIR` adds your own presets, and `--hydra-help` has the rest."""


def help_text(composer: Composer, config: DictConfig) -> str:
    values: Any = OmegaConf.to_container(config)
    header = values.pop("hydra")["help"]["header"].strip()
    described = descriptions(composer.schema)
    for registry in (TASKS, MODELS):
        if isinstance(values.get(registry.kind), dict):
            schema = registry[values[registry.kind]["name"]].schema()
            described |= descriptions(schema, f"{registry.kind}.")
            described[f"{registry.kind}.name"] = {"help": f"the kind; {registry.kind}= sets it"}

    common: list[str] = []
    rest: list[str] = []
    for key, value in flatten(values).items():
        about = described.get(key, {})
        (common if about.get("common") else rest).append(_line(key, value, about.get("help", "")))
    presets = [
        textwrap.fill(f"  {group}: {', '.join(options)}", _WIDTH, subsequent_indent="      ")
        for group, options in composer.groups().items()
    ]
    sections = {"Common settings": common, "Presets, as in model=NAME": presets, "Settings": rest}
    parts = [f"== {title} ==\n" + "\n".join(lines) for title, lines in sections.items() if lines]
    return "\n\n".join([header, *parts, _FOOTER])


def descriptions(schema: type, prefix: str = "") -> dict[str, Any]:
    """`setting`'s metadata by key. A field that only changes a default inherits it."""
    declared = declarations(schema, prefix.rstrip("."))
    return {
        key: {"help": about.help, "common": about.common and not key.startswith("probe.")}
        for key, about in declared.items()
        if about.help
    }


def _line(key: str, value: Any, about: str) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value, separators=(",", ":"))
    typed = f"{key}={text if len(text) <= 20 else text[:17] + '...'}"
    return f"  {typed:{_KEY_WIDTH}}  {about}".rstrip()
