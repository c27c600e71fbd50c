"""A model on the Hugging Face hub, as a folder in the local cache."""

import logging
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType

from w2v.checkpoints.convert.hugging_face_import import (
    WEIGHTS,
    ModelFolder,
    adapter_names,
    choose_adapter,
)
from w2v.errors import W2VError, cause_of, import_extra, require

logger = logging.getLogger(__name__)


def fetch(address: str, language: str | None = None) -> ModelFolder:
    """The folder of NAME or NAME@REVISION. The network is used only for what the cache lacks."""
    name, pinned, revision = address.partition("@")
    require(
        name and (revision or not pinned),
        f"hf:{address} is incomplete. Write hf:NAME, or hf:NAME@REVISION for a commit or a tag.",
    )
    hub = import_extra("huggingface_hub", "hf")
    cached = None
    try:
        cached = _cached(hub, name, revision or None, language)
        if cached and _has_companions(cached):
            return cached
        return ModelFolder(_download(hub, name, revision or None, language))
    except W2VError:
        raise
    except Exception as error:  # the library raises many types, for names, access and the network
        cause = cause_of(error)
        if cached:
            logger.info(
                f"The hub gave no more of hf:{address} ({cause}), so {cached.path} is used."
            )
            return cached
        raise W2VError(
            f"Cannot fetch hf:{address} ({cause}). Check the name and the network, or download "
            "the model and give its folder."
        ) from error


def _cached(
    hub: ModuleType, name: str, revision: str | None, language: str | None
) -> ModelFolder | None:
    """The cache's folder, if that has the config and all the weights."""
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = ModelFolder(Path(config).parent)
    if language and not any((folder.path / file).is_file() for file in adapter_names(language)):
        return None
    files = folder.weight_files()
    return folder if files and all(file.is_file() for file in files) else None


def _has_companions(folder: ModelFolder) -> bool:
    """transformers fetches a model without its preprocessor and tokenizer, unless asked to."""
    is_recogniser = "ForCTC" in str(folder.json("config.json").get("architectures"))
    return bool(folder.preprocessor() and (not is_recogniser or folder.json("vocab.json")))


def _download(hub: ModuleType, name: str, revision: str | None, language: str | None) -> Path:
    """File by file, because `snapshot_download` lists them without a deadline."""
    patience = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    listed = hub.model_info(name, revision=revision, timeout=patience).siblings or []
    files = [file.rfilename for file in listed if "/" not in file.rfilename]
    by_format = ([file for file in files if fnmatch(file, pattern)] for pattern in WEIGHTS)
    weights = next(filter(None, by_format), [])
    require(
        weights and "config.json" in files,
        f"hf:{name} is not in transformers' format: it needs a config.json, and a "
        "model.safetensors or pytorch_model.bin. If it has a fairseq .pt file, download that.",
    )
    if language:
        weights.insert(0, choose_adapter(files, language, f"hf:{name}"))
    # The weights come last, so that an interrupted download does not look whole.
    for file in [*(file for file in files if file.endswith(".json")), *weights]:
        path = hub.hf_hub_download(name, file, revision=revision)
    return Path(path).parent
