"""MMS's languages: each has a file of adapters with its CTC head, and its part of vocab.json."""

from pathlib import Path
from typing import Any

from w2v.checkpoints.convert.ctc_head import ctc_vocabulary
from w2v.checkpoints.convert.hugging_face_tokenizer import read_json
from w2v.errors import W2VError, require, suggest
from w2v.text.token_file import MOST_TOKENS

_LANGUAGES_SHOWN = 20


def choose_adapter(files: list[str], language: str, source: object) -> str:
    """The name of a language's file, among those of a folder or a repository."""
    for name in adapter_names(language):
        if name in files:
            return name
    known = {file.split(".")[1] for file in files if file.startswith("adapter.")}
    require(known, f"{source} has no adapters for languages. Leave :{language} out.")
    advice = None if len(known) <= _LANGUAGES_SHOWN else "Use its ISO 639-3 code, such as fra."
    # Where a language has several scripts, its code is followed by theirs.
    scripts = [name for name in known if name.startswith(f"{language}-")]
    hint = f"Choose from: {', '.join(sorted(scripts))}." if scripts else None
    raise W2VError(
        f"{source} has no adapter for {language}. {hint or suggest(language, known, advice)}"
    )


def adapter_names(language: str) -> list[str]:
    return [f"adapter.{language}.safetensors", f"adapter.{language}.bin"]


def vocabularies(folder: Path) -> dict[str, dict[str, int]]:
    """By language. Empty for a folder with one plain vocabulary."""
    listed = read_json(folder / "vocab.json")
    return {language: labels for language, labels in listed.items() if isinstance(labels, dict)}


def default_language(folder: Path) -> str | None:
    """The one whose adapters are among the folder's main weights, if it says."""
    known = vocabularies(folder)
    named = read_json(folder / "tokenizer_config.json").get("target_lang")
    if named in known:
        return named
    return next(iter(known)) if len(known) == 1 else None


def language_vocabulary(folder: Path, language: str, outputs: int | None) -> dict[str, Any]:
    """For a head of `outputs` tokens, or else for all that are listed."""
    source = folder / "vocab.json"
    labels = vocabularies(folder).get(language)
    if not labels:
        raise W2VError(f"{source} has no tokens for {language}. Copy it from the adapter's model.")
    by_label = {label: name for name, label in labels.items()}
    require(
        outputs is None or max(by_label) < outputs <= MOST_TOKENS,
        f"{source} has {len(labels)} tokens for {language}, and the head has {outputs} outputs. "
        "Name the language of the head, as in checkpoint=FOLDER:fra.",
    )
    names = [by_label.get(label, "<unk>") for label in range(outputs or len(labels))]
    settings = read_json(folder / "tokenizer_config.json")

    def token(key: str, default: str) -> str:
        value = settings.get(key) or default
        return value["content"] if isinstance(value, dict) else value

    # The tokenizer decides the blank, since config.json has one pad_token_id for all languages.
    blank = token("pad_token", "<pad>")
    require(blank in names, f"{source} lacks CTC's blank, {blank}, for {language}. Add it.")
    separator = token("word_delimiter_token", "|")
    return ctc_vocabulary(names, names.index(blank), separator * (separator in names), source)
