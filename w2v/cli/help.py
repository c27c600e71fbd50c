"""A command's `--help`, which fits a screen or two, and its `--help-all`."""

import json
import re
import textwrap
from typing import Any

from omegaconf import DictConfig, OmegaConf

from w2v.config.composer import Composer
from w2v.registry import MODELS, TASKS
from w2v.utils.settings import Declaration, declarations, flatten

_WIDTH = 100
_KEY_WIDTH = 28
_FITTED = ("optim.", "task.", "trainer.max_updates", "trainer.batch_seconds")
_FOOTER = """\
Give settings as key=value. `--help-all` lists every one, and `--cfg job` prints their values.
`--multirun` sweeps key=a,b, and `--hydra-help` has Hydra's other flags."""


def help_text(composer: Composer, config: DictConfig, is_full: bool) -> str:
    """The header starts with the usage, whose keys come first. Those in brackets are optional."""
    values: Any = OmegaConf.to_container(config)
    header = values.pop("hydra")["help"]["header"].strip()
    declared = declarations(composer.schema)
    for registry in (TASKS, MODELS) if composer.is_run else ():
        kind = registry.kind
        declared |= declarations(registry[values[kind]["name"]].schema(), kind)
        declared[f"{kind}.name"] = Declaration(f"the kind; {kind}= sets it")

    usage = header.splitlines()[0]
    named = re.findall(r"([\w.]+)=", usage)
    required = re.findall(r"([\w.]+)=", usage.partition("[")[0])
    # Unless the user names a preset and starts from nothing, a run is sized after the scan.
    is_fitted = composer.is_run and bool(
        composer.finetunes or composer.resolved.defaults["model"] or values["init_from"]
    )
    titles = "Required", "Common settings", "Chosen for the run, unless you give them"
    sections: dict[str, list[str]] = {title: [] for title in (*titles, "Presets", "Other settings")}
    flat = flatten(values)
    for key in dict.fromkeys([*filter(flat.__contains__, named), *flat]):
        about = declared.get(key, Declaration())
        is_common = key in named or (about.common and not key.startswith(("probe.", "evaluate.")))
        if key in required:
            sections[titles[0]].append(_line(f"{key}=", about.help))
        elif is_common and is_fitted and key.startswith(_FITTED):
            sections[titles[2]].append(_line(f"{key}=", about.help))
        elif is_common or is_full:
            title = titles[1] if is_common else "Other settings"
            sections[title].append(_line(f"{key}={_short(flat[key])}", about.help))
    for group, options in composer.presets().items():
        if group in named or is_full:
            sections["Presets"].append(_line(f"{group}=", ", ".join(options)))
    parts = [f"{title}:\n" + "\n".join(lines) for title, lines in sections.items() if lines]
    return "\n\n".join([f"usage: {header}", *parts, _FOOTER])


def _short(value: Any) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value, separators=(",", ":"))
    return text if len(text) <= 20 else text[:17] + "..."


def _line(typed: str, about: str) -> str:
    start = f"  {typed:{_KEY_WIDTH}}  "
    indent = " " * (_KEY_WIDTH + 4)
    return textwrap.fill(about, _WIDTH, initial_indent=start, subsequent_indent=indent) or start
