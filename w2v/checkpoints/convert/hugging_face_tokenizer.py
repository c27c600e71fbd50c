"""A CTC recogniser's tokens, from and to the files of transformers' tokenizer."""

import json
import logging
from pathlib import Path
from typing import Any

from w2v.checkpoints.convert.ctc_head import are_capitals, ctc_vocabulary
from w2v.errors import W2VError, require
from w2v.text.token_file import MOST_TOKENS
from w2v.text.tokens import BLANK, Tokens

logger = logging.getLogger(__name__)

_LETTERS = "Wav2Vec2CTCTokenizer"
_PHONEMES = "Wav2Vec2PhonemeCTCTokenizer"


def missing_vocabulary(folder: Path) -> str | None:
    """Why a trained CTC head in this folder cannot be used, if it cannot."""
    if (folder / "vocab.json").is_file():
        return None
    above = folder.absolute().parent
    source = above if (above / "vocab.json").is_file() else "where its tokenizer was saved"
    return (
        f"{folder} has a trained CTC head, but no vocab.json to name its outputs. Copy vocab.json "
        f"and tokenizer_config.json into it from {source}."
    )


def read_vocabulary(folder: Path, outputs: int, pad_token_id: object) -> dict[str, Any]:
    settings = read_json(folder / "special_tokens_map.json")
    settings |= read_json(folder / "tokenizer_config.json")
    names = _names(folder, outputs, settings)
    kind = settings.get("tokenizer_class") or read_json(folder / "config.json").get(
        "tokenizer_class"
    )
    separator = _token(settings, "word_delimiter_token") or "|"
    if not any(separator in name for name in names):
        separator = " " if " " in names else ""
    blank = _blank(folder, names, pad_token_id, _token(settings, "pad_token"))
    vocabulary = ctc_vocabulary(names, blank, separator, folder, spaced=kind == _PHONEMES)
    if settings.get("do_lower_case"):
        vocabulary["upper_case"] = False
    return vocabulary


def tokenizer_files(vocabulary: dict[str, Any]) -> dict[str, Any]:
    tokens = Tokens.of(vocabulary)
    names = list(tokens.names)
    if vocabulary["upper_case"]:
        for label, name in enumerate(names):
            capital = tokens.normalise.upper(name)
            if len(name) == 1 and capital not in names:  # or two tokens would share one name
                names[label] = capital
    settings: dict[str, Any] = {
        "tokenizer_class": _PHONEMES if tokens.spaced else _LETTERS,
        "word_delimiter_token": tokens.separator or None,
        "pad_token": names[tokens.blank],
        "unk_token": next((n for n in ("<unk>", "[UNK]") if n in names), names[tokens.blank]),
        "bos_token": None,
        "eos_token": None,
    }
    if tokens.spaced:
        settings["do_phonemize"] = False
    elif tokens.by_letters and not vocabulary["upper_case"] and are_capitals(names):
        settings["do_lower_case"] = True
    return {
        "vocab.json": {name: label for label, name in enumerate(names)},
        "tokenizer_config.json": settings,
    }


def read_json(path: Path) -> dict[str, Any]:
    """An absent file is empty."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise W2VError(f"{path} is not readable JSON ({error}). Download it again.") from error


def _names(folder: Path, outputs: int, settings: dict[str, Any]) -> list[str]:
    require(
        outputs <= MOST_TOKENS,
        f"{folder} has a head of {outputs:,} tokens, and w2v's limit is {MOST_TOKENS:,}.",
    )
    labels = read_json(folder / "added_tokens.json") | read_json(folder / "vocab.json")
    require(
        all(isinstance(label, int) for label in labels.values()),
        f"{folder} has a vocabulary for each of several languages, which w2v cannot load.",
    )
    by_label = {str(label): name for name, label in labels.items()}
    added = settings.get("added_tokens_decoder")
    added = added if isinstance(added, dict) else {}
    return [by_label.get(str(n)) or _token(added, str(n)) or "<unk>" for n in range(outputs)]


def _blank(folder: Path, names: list[str], pad_token_id: object, pad_token: str | None) -> int:
    """transformers trains with the model's pad_token_id, and decodes with the tokenizer's pad."""
    trained = [label for label in range(len(names)) if label == pad_token_id]
    decoded = [label for label, name in enumerate(names) if name == (pad_token or "<pad>")]
    require(
        trained or decoded,
        f"{folder} does not say which token is CTC's blank. Set pad_token_id in its config.json.",
    )
    # A converted model may be left with the default pad_token_id, whatever token that is.
    is_padding = trained and names[trained[0]].lower() in ("<pad>", "[pad]", BLANK)
    blank = trained[0] if is_padding or not decoded else decoded[0]
    if trained and decoded and trained != decoded[:1]:
        logger.warning(
            f"In {folder}, config.json's pad_token_id is {names[trained[0]]!r} and the tokenizer's "
            f"pad_token is {names[decoded[0]]!r}. CTC's blank is taken to be {names[blank]!r}."
        )
    return blank


def _token(settings: dict[str, Any], key: str) -> str | None:
    value = settings.get(key)
    value = value.get("content") if isinstance(value, dict) else value
    return value if isinstance(value, str) else None
