"""What `lm=` names: an ARPA file, a KenLM binary, or plain text to build a model from."""

import contextlib
import importlib.util
import itertools
import logging
import mmap
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from w2v.decoding.arpa import looks_like_arpa, read_arpa
from w2v.decoding.kneser_ney import kneser_ney
from w2v.decoding.ngrams import NOT_WORDS, NgramModel
from w2v.errors import W2VError, require
from w2v.text.normalise import UNSPACED, Normaliser, unspaced_parts
from w2v.utils.cache import CacheEntry
from w2v.utils.lines import read_lines
from w2v.utils.places import file_stamp

logger = logging.getLogger(__name__)

MOST_TEXT_WORDS = 50_000_000  # its n-grams are counted in memory
_PRUNE_ABOVE_BYTES = 1 << 20  # of the file of text
_LIST_SUFFIXES = (".tsv", ".csv", ".json", ".jsonl")
_SAMPLE_SENTENCES = 1000  # that show whether the text has spaces between its words
_LONGEST_MEAN_WORD = 5  # characters; longer runs of a script without spaces are clauses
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


def open_language_model(
    file: str, encoding: str | None, normalise: Normaliser, order: int
) -> "NgramModel | KenlmBinary":
    path = lm_path(file)
    if _is_kenlm_binary(path):
        return KenlmBinary(path)
    return load_ngrams(file, encoding, normalise, order)


def _is_kenlm_binary(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(len(_BINARY_MAGIC)) == _BINARY_MAGIC
    except OSError as error:
        raise W2VError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def load_ngrams(file: str, encoding: str | None, normalise: Normaliser, order: int) -> NgramModel:
    """An ARPA file's model, or one of this order that is built from plain text. Both are cached."""
    path = lm_path(file)
    is_text = _is_text(path, encoding)
    require(
        not is_text or not any(suffix.lower() in _LIST_SUFFIXES for suffix in path.suffixes[-2:]),
        f"lm={file} is named as a table or as JSON, whose paths and headings would become words. "
        "Give a .txt file with the text alone, a sentence a line.",
    )
    entry = _cache_entry(path, "n-grams", encoding, (normalise, order) if is_text else None)
    if cached := entry.load(NgramModel.load):
        return cached
    if is_text:
        logger.info(f"Building a {order}-gram language model from the sentences of {path}.")
        least_count = 2 if path.stat().st_size > _PRUNE_ABOVE_BYTES else 1
        model = kneser_ney(_segmented(_sentences(path, encoding, normalise)), order, least_count)
    else:
        logger.info(f"Reading {path}. Later commands will load it from the cache.")
        model = read_arpa(path, encoding)
    entry.store(model.save)
    return model


class KenlmBinary:
    """Only KenLM can read its binaries, so the search asks it for each score.

    Words and states are numbered as an `NgramModel`'s are: state 0 has no history.
    """

    def __init__(self, path: Path) -> None:
        listed = (word for word in _binary_words(path) if word not in NOT_WORDS)
        self.words = [*NOT_WORDS, *listed]
        require(
            importlib.util.find_spec("kenlm"),
            f"{path} is a KenLM binary. Give the ARPA file or the text that it was built from, or "
            "install KenLM's binding, which needs a C++ compiler: pip install kenlm",
        )
        self._kenlm = importlib.import_module("kenlm")
        try:
            self._model = self._kenlm.Model(str(path))
        except OSError as error:
            cause = " ".join(str(error).split())[-200:]
            raise W2VError(f"KenLM cannot load {path}: {cause} Build the model again.") from error
        self.forget_states()
        self.rows = NgramModel.without_words().rows  # the compiled search takes some

    def forget_states(self) -> None:
        empty = self._kenlm.State()
        self._model.NullContextWrite(empty)
        self._states = [empty]
        self._numbers = {empty: 0}

    def advance(self, state: int, word: int) -> tuple[float, int]:
        following = self._kenlm.State()
        score = self._model.BaseScore(self._states[state], self.words[word], following)
        number = self._numbers.setdefault(following, len(self._states))
        if number == len(self._states):
            self._states.append(following)
        return score, number

    def unigrams(self) -> list[float]:
        return [self.advance(0, word)[0] for word in range(len(self.words))]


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

    logger.info(
        f"{path} has sentences of the validation set, so the decoder is tuned without them."
    )
    with _cache_entry(path, "text", encoding, bare, sorted(unwanted)).file(write) as copy:
        yield str(copy)


def _is_text(path: Path, encoding: str | None) -> bool:
    return not (_is_kenlm_binary(path) or looks_like_arpa(path, encoding))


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


def _segmented(sentences: Iterator[list[str]]) -> Iterator[list[str]]:
    """Text in a script without spaces becomes characters, unless it is split into words already."""
    sample = list(itertools.islice(sentences, _SAMPLE_SENTENCES))
    runs = [word for words in sample for word in words if UNSPACED.search(word)]
    sentences = itertools.chain(sample, sentences)
    if sum(len(unspaced_parts(run)) for run in runs) <= _LONGEST_MEAN_WORD * len(runs):
        return sentences
    logger.info("The text has no spaces between its words, so the model is of its characters.")
    return ([part for word in words for part in unspaced_parts(word)] for words in sentences)


def _binary_words(path: Path) -> list[str]:
    """The binding cannot list them. They end the file, from <unk> on, each with a zero byte."""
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
