"""What `lm=` names: an ARPA file, a KenLM binary, or plain text to build a model from."""

import contextlib
import errno
import logging
import mmap
import os
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from w2v.decoding.arpa import (
    END,
    NOT_WORDS,
    START,
    looks_like_arpa,
    read_arpa,
    read_unigrams,
    write_arpa,
)
from w2v.decoding.kneser_ney import KneserNey
from w2v.errors import W2VError, import_extra, require
from w2v.text.normalise import Normaliser
from w2v.utils.cache import CacheEntry
from w2v.utils.lines import read_lines
from w2v.utils.places import file_stamp

logger = logging.getLogger(__name__)

MOST_TEXT_WORDS = 50_000_000
_PRUNE_ABOVE_BYTES = 1 << 20  # of the file of text
_LIST_SUFFIXES = (".tsv", ".csv", ".json", ".jsonl")
# KenLM's binary, version 5: the magic, test values, the order, and whether the words are listed.
_BINARY_MAGIC = b"mmap lm "
_BINARY_HEADER = struct.Struct("<100x?7xQ")  # and the number of unigrams


def lm_path(file: str) -> Path:
    path = Path(file).expanduser()
    require(
        path.is_file(),
        f"lm={file} is not a file. Give an ARPA or KenLM language model, or plain text.",
    )
    return path


def is_kenlm_binary(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(len(_BINARY_MAGIC)) == _BINARY_MAGIC
    except OSError as error:
        raise W2VError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


@contextlib.contextmanager
def as_model(file: str, encoding: str | None, normalise: Normaliser, order: int) -> Iterator[Path]:
    """The file itself, or for plain text the ARPA model of this order that is built from it."""
    path = lm_path(file)
    if not _is_text(path, encoding):
        yield path
        return
    require(
        not any(suffix.lower() in _LIST_SUFFIXES for suffix in path.suffixes[-2:]),
        f"lm={file} is named as a table or as JSON, whose paths and headings would become words. "
        "Give a .txt file with the text alone, a sentence a line.",
    )

    def build(target: Path) -> None:
        logger.info(f"Building a {order}-gram language model from the sentences of {path}.")
        least_count = 2 if path.stat().st_size > _PRUNE_ABOVE_BYTES else 1
        model = KneserNey(_sentences(path, encoding, normalise), order, least_count)
        write_arpa(target, model.counts, model.ngrams())

    with _cache_entry(path, "model", encoding, normalise, order).file(build) as built:
        logger.info(f"{path} is plain text, a sentence a line. Its {order}-gram is {built}.")
        yield built


@contextlib.contextmanager
def without_sentences(
    file: str, encoding: str | None, normalise: Normaliser, texts: Iterable[str]
) -> Iterator[str]:
    """A copy of plain text without the lines that say one of `texts`, or else the file itself."""
    path = lm_path(file)
    bare = normalise.only_punctuation_of([])
    unwanted = {tuple(bare.words(text)) for text in texts} - {()}
    sentences = _sentences(path, encoding, bare) if _is_text(path, encoding) else []
    if {tuple(words) in unwanted for words in sentences} != {True, False}:
        yield file  # it has none of those sentences, or has no others
        return

    def write(target: Path) -> None:
        lines = (line.text for line in read_lines(path, encoding=encoding))
        with target.open("w", encoding=encoding or "utf-8", errors="replace") as out:
            out.writelines(f"{text}\n" for text in lines if tuple(bare.words(text)) not in unwanted)

    logger.info(f"{path} has sentences of the validation set, so its weight is tuned without them.")
    with _cache_entry(path, "text", encoding, bare, sorted(unwanted)).file(write) as copy:
        yield str(copy)


def model_words(path: Path, encoding: str | None) -> list[str]:
    """The words as the model spells them, without <s>, </s> and <unk>."""
    words = _binary_words(path) if is_kenlm_binary(path) else read_unigrams(path, encoding)
    return [word for word in dict.fromkeys(words) if word.lower() not in NOT_WORDS]


def load_kenlm(path: Path, encoding: str | None, words: list[str]) -> Any:
    """The result scores each of the different `words` by its place in the list.

    KenLM takes only UTF-8 with tabs and no title, so an ARPA file in another layout is copied.
    """
    dictionary = import_extra("flashlight.lib.text.dictionary", "beam").Dictionary()
    for word in words:
        dictionary.add_entry(word)
    kenlm = import_extra("flashlight.lib.text.decoder.kenlm", "beam")

    def load(source: Path) -> Any:
        try:
            return kenlm.KenLM(str(source), dictionary)
        except (RuntimeError, ValueError) as error:
            if os.strerror(errno.ENOMEM) in str(error):
                raise MemoryError from error
            cause = " ".join(str(error).split())[-200:]
            raise W2VError(f"KenLM cannot load {path}: {cause} Build the model again.") from error

    if is_kenlm_binary(path):
        return load(path)
    copy = _cache_entry(path, "copy", encoding)
    if not copy.path.exists():
        with contextlib.suppress(W2VError):
            if encoding:
                read_unigrams(path)  # fails in a code page, whose words KenLM would not match
            return load(path)
    with copy.file(lambda target: _copy_for_kenlm(path, encoding, target)) as copied:
        return load(copied)


def _copy_for_kenlm(source: Path, encoding: str | None, target: Path) -> None:
    words = read_unigrams(source, encoding)
    for mark in (START, END):
        require(
            mark in words,
            f"{source} has no 1-gram for {mark}, which KenLM needs. Add the line '-99 {mark}' "
            "under \\1-grams:, or build the model again.",
        )
    logger.info(f"KenLM does not take the layout of {source}, so a copy is being made for it.")
    sizes = Counter(len(ngram.words) for ngram in read_arpa(source, encoding))
    counts = [sizes[order] for order in range(1, max(2, *sizes) + 1)]  # KenLM needs two orders
    write_arpa(target, counts, read_arpa(source, encoding))


def _is_text(path: Path, encoding: str | None) -> bool:
    return not (is_kenlm_binary(path) or looks_like_arpa(path, encoding))


def _sentences(path: Path, encoding: str | None, normalise: Normaliser) -> Iterator[list[str]]:
    total = 0
    for line in read_lines(path, encoding=encoding):
        if words := [w for w in normalise.words(line.text) if w.lower() not in NOT_WORDS]:
            total += len(words)
            if total > MOST_TEXT_WORDS:
                raise W2VError(
                    f"{path} has over {MOST_TEXT_WORDS:,} words, the limit for plain text. Give "
                    "a part of it, or an ARPA file built with KenLM's lmplz."
                )
            yield words
    require(total, f"{path} has no words. Give text with a sentence a line, or an ARPA file.")


def _binary_words(path: Path) -> list[str]:
    """flashlight cannot list them. They end the file, from <unk> on, each closed by a zero byte."""
    require(path.stat().st_size > _BINARY_HEADER.size, f"{path} is cut short. Build it again.")
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        listed, count = _BINARY_HEADER.unpack_from(data)
        require(listed, f"{path} does not list its words. Build it without -v, or give the ARPA.")
        start = data.rfind(b"<unk>\0")
        words = data[start:].split(b"\0")[:-1] if start >= 0 else []
    # The count leaves out an <unk> that KenLM had to add.
    require(len(words) - count in (0, 1), f"{path} is damaged or cut short. Build it again.")
    return [word.decode(errors="replace") for word in words]


def _cache_entry(source: Path, *settings: object) -> CacheEntry:
    return CacheEntry("lm", (str(source.resolve()), settings), file_stamp(source), subfolders=1)
