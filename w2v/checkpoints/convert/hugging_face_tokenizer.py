"""A CTC recogniser's tokens, from and to the files of transformers' tokenizer."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from w2v.errors import W2VError, require
from w2v.text.tokens import Tokens


def read_vocabulary(folder: Path, outputs: int, blank: int) -> dict[str, Any]:
    labels = read_json(folder / "added_tokens.json") | read_json(folder / "vocab.json")
    require(
        all(isinstance(label, int) for label in labels.values()),
        f"{folder} has a vocabulary for each of several languages, which w2v cannot load.",
    )
    by_label = {label: name for name, label in labels.items()}
    names = [by_label.get(label, "<unk>") for label in range(outputs)]
    separator = read_json(folder / "tokenizer_config.json").get("word_delimiter_token") or "|"
    separator = separator["content"] if isinstance(separator, dict) else separator
    letters = "".join(name for name in names if len(name) == 1)
    return {"tokens": asdict(Tokens(names, blank, separator)), "upper_case": letters.isupper()}


def tokenizer_files(vocabulary: dict[str, Any]) -> dict[str, Any]:
    tokens = Tokens(**vocabulary["tokens"])
    upper_case = vocabulary["upper_case"]
    names = [n.upper() if upper_case and len(n) == 1 else n for n in tokens.names]
    special = {"pad_token": names[tokens.blank], "word_delimiter_token": tokens.separator}
    special["unk_token"] = "<unk>" if "<unk>" in names else names[tokens.blank]
    absent = {"bos_token": None, "eos_token": None}
    return {
        "vocab.json": {name: label for label, name in enumerate(names)},
        "tokenizer_config.json": {"tokenizer_class": "Wav2Vec2CTCTokenizer", **special, **absent},
    }


def read_json(path: Path) -> dict[str, Any]:
    """An absent file is empty."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise W2VError(f"{path} is not readable JSON ({error}). Download it again.") from error
