"""Hydra's and OmegaConf's errors, as one paragraph with the likeliest fix."""

import contextlib
import re
from collections.abc import Iterator

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from w2v.config.composer import Composer
from w2v.errors import W2VError, suggest

# What users of other toolkits try first.
_TRACKER_HINT = "Set tracker={0}, and the rest through {0}'s own environment variables."
_HINTS = {name: _TRACKER_HINT.format(name) for name in ("wandb", "mlflow")}
_SYNONYMS = {"output": "out", "model": "checkpoint", "data": "train", "input": "data"}
_TYPES = {"Integer": "a whole number", "Float": "a number", "bool": "true or false"}
_GROUP_HINTS = {
    **dict.fromkeys(("task", "model"), " A plug-in's needs plugins=[MODULE]."),
    "hydra/launcher": " For submitit_slurm, run: pip install hydra-submitit-launcher",
}


@contextlib.contextmanager
def explained(composer: Composer) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise W2VError(_explain(error, composer)) from error


def _explain(error: Exception, composer: Composer) -> str:
    text = str(error)
    # Hydra gives the key of a mistyped override only in its message.
    if mistyped := re.search(r"Could not override '([^']+)'", text):
        return _unknown(mistyped[1], composer)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        hint = _GROUP_HINTS.get(group, "")
        return f"{group}={option} is unknown. {suggest(option, error.options)}{hint}"
    if isinstance(error, OverrideParseException):
        if "=" not in error.override and "data" in composer.declared():
            return f"Settings are written key=value. Did you mean data={error.override}?"
        return (
            f"Cannot parse {error.override!r}. Settings are written key=value, and a list as "
            "key=[a,b]."
        )
    cause = error.__cause__ or error.__context__ or error
    cause = error if isinstance(error, OmegaConfBaseException) else cause
    if isinstance(cause, OmegaConfBaseException) and (key := str(cause.full_key or "")):
        if isinstance(cause, ConfigKeyError | ConfigAttributeError):
            return _unknown(key, composer)
        if isinstance(cause.value, list) or OmegaConf.is_list(cause.value):
            return f"{key} takes one value, not a list. For each in turn: --multirun {key}=a,b."
        for name, wanted in _TYPES.items():
            if re.search(rf"(converted to|valid) {name}", str(cause)):
                return f"{key}={cause.value} is impossible: give {wanted}."
        return f"The value of {key} is impossible: {str(cause).splitlines()[0]}."
    return " ".join(text.split("Config search path")[0].split())


def _unknown(key: str, composer: Composer) -> str:
    known = set(composer.declared())
    if key in known:
        return f"{key} is not a setting of this {key.partition('.')[0]}, but of another."
    if _SYNONYMS.get(key) in known:
        return f"{key} is not a setting of {composer.command}. Did you mean {_SYNONYMS[key]}?"
    known |= {name.partition(".")[0] for name in known}
    otherwise = f"`w2v {composer.command} --help-all` lists them."
    hint = _HINTS.get(key.partition(".")[0]) or suggest(key, known, otherwise)
    return f"{key} is not a setting. {hint}"
