"""`w2v COMMAND --help`: each setting with its value and its one line."""

import json
import textwrap
from typing import Any

from omegaconf import DictConfig, OmegaConf

from w2v.config.composer import Composer
from w2v.registry import MODELS, TASKS
from w2v.utils.settings import Declaration, declarations, flatten

_WIDTH = 100
_KEY_WIDTH = 36
_FOOTER = """\
Set any of these as key=value. `--cfg job` prints the result, `--multirun` sweeps key=a,b,
`--config-dir DIR` adds your own presets, and `--hydra-help` has the rest."""


def help_text(composer: Composer, config: DictConfig) -> str:
    values: Any = OmegaConf.to_container(config)
    header = values.pop("hydra")["help"]["header"].strip()
    declared = declarations(composer.schema)
    for registry in (TASKS, MODELS) if composer.is_run else ():
        kind = registry.kind
        declared |= declarations(registry[values[kind]["name"]].schema(), kind)
        declared[f"{kind}.name"] = Declaration(f"the kind; {kind}= sets it")

    common: list[str] = []
    rest: list[str] = []
    for key, value in flatten(values).items():
        about = declared.get(key, Declaration())
        is_common = about.common and not key.startswith("probe.")  # those are, in `w2v probe`
        (common if is_common else rest).append(_line(key, value, about.help))
    presets = [
        textwrap.fill(f"  {group}: {', '.join(options)}", _WIDTH, subsequent_indent="      ")
        for group, options in composer.presets().items()
    ]
    sections = {"Common settings": common, "Presets, as in model=NAME": presets, "Settings": rest}
    parts = [f"== {title} ==\n" + "\n".join(lines) for title, lines in sections.items() if lines]
    return "\n\n".join([header, *parts, _FOOTER])


def _line(key: str, value: Any, about: str) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value, separators=(",", ":"))
    typed = f"{key}={text if len(text) <= 20 else text[:17] + '...'}"
    return f"  {typed:{_KEY_WIDTH}}  {about}".rstrip()
