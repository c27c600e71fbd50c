"""CTC beam search over a lexicon, with a word language model, through flashlight-text."""

import itertools
import logging
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from w2v.decoding.arpa import NOT_WORDS, is_kenlm_binary, read_arpa
from w2v.errors import W2VError, import_extra, require
from w2v.text.lexicon import Lexicon
from w2v.text.normalise import fold
from w2v.text.tokens import Span, Tokens

logger = logging.getLogger(__name__)


class BeamSearch:
    """Without a lexicon, the language model's words are spelt as in training."""

    def __init__(self, tokens: Tokens, lexicon: Lexicon, lm: str | None, beam: int) -> None:
        self.tokens, self.beam = tokens, beam
        self._library = library = import_extra("flashlight.lib.text.decoder", "beam")
        self._separator = tokens.label(tokens.separator)
        if lm and not is_kenlm_binary(lm):
            unigrams = itertools.takewhile(lambda ngram: len(ngram.words) == 1, read_arpa(lm))
            in_lm = {fold(words[0]): words[0] for words, *_ in unigrams}
        else:
            in_lm = _kenlm_words(lm) if lm else {}
        usable = _spellable(tokens, lexicon, [word for word in in_lm if word not in NOT_WORDS])
        require(
            not lm or any(word in in_lm for word in usable),
            f"{lm} has none of the lexicon's words. Give a language model of words.",
        )
        self._words = list(usable)
        self._lm = _kenlm(lm, [in_lm.get(w, w) for w in usable]) if lm else library.ZeroLM()
        self._silence = tokens.blank if self._separator is None else self._separator
        self._trie, start = library.Trie(len(tokens.names), self._silence), self._lm.start(False)
        for number, ways in enumerate(usable.values()):
            score = self._lm.score(start, number)[1]
            for way in ways:
                self._trie.insert(tokens.packed(way), number, score)
        self._trie.smear(library.SmearingMode.MAX)

    def __call__(self, logits: np.ndarray, lm_weight: float, word_score: float) -> list[Span]:
        library, frames = self._library, len(logits)
        logits = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        if self._separator is not None:  # training leaves out the last word's, which ends it here
            closing = np.full((1, logits.shape[1]), -100.0)
            closing[0, self._separator] = 0
            logits = np.concatenate([logits, closing])
        emissions = np.ascontiguousarray(logits, np.float32)  # the library reads raw memory
        options = library.LexiconDecoderOptions(
            beam_size=self.beam, beam_size_token=min(100, emissions.shape[1]), beam_threshold=25.0,
            lm_weight=lm_weight, word_score=word_score, unk_score=-math.inf, sil_score=0.0,
            log_add=False, criterion_type=library.CriterionType.CTC,
        )  # fmt: skip
        special = (self._silence, self.tokens.blank, len(self._words))
        decoder = library.LexiconDecoder(options, self._trie, self._lm, *special, [], False)
        found = decoder.decode(emissions.ctypes.data, *emissions.shape)
        if not found:
            return []
        best = max(found, key=lambda result: result.score)
        # Both lists have an extra entry at each end. A word is listed at its last token.
        path, spans, start = best.tokens[1:], [], 0
        quiet = (self.tokens.blank, self._separator)
        for end, word in enumerate(best.words[1:], start=1):
            if word >= 0:
                spoken = [t for t in range(start, min(end, frames)) if path[t] not in quiet]
                spoken = spoken or [min(end, frames) - 1]
                spans.append(Span(self._words[word], spoken[0], spoken[-1] + 1))
                start = end
        return spans


def _spellable(tokens: Tokens, lexicon: Lexicon, lm_words: list[str]) -> Lexicon:
    """The words to search for, with those of their spellings that the model has tokens for."""

    def known(spelt: Lexicon) -> Lexicon:
        kept = {
            w: [s for s in ways if None not in map(tokens.label, s)] for w, ways in spelt.items()
        }
        return {word: ways for word, ways in kept.items() if ways}

    words = list(lexicon) or lm_words
    usable = known({word: list(map(tokens.separated, ways)) for word, ways in lexicon.items()})
    if 2 * len(usable) <= len(lexicon):
        if lexicon:
            logger.info(
                "The lexicon is not in this model's tokens, so its words are spelt as in training."
            )
        usable = known({word: tokens.spellings(word) for word in words})
    require(
        usable,
        f"None of {len(words)} words can be spelt with this model's tokens "
        f"({' '.join(tokens.names[:12])} ...). Give a lexicon= in those.",
    )
    if len(usable) < len(words):
        logger.info(f"{len(words) - len(usable)} words need tokens that the model lacks.")
    return usable


def _kenlm(file: str, words: list[str]) -> Any:
    dictionary = import_extra("flashlight.lib.text.dictionary", "beam").Dictionary()
    for word in words:
        dictionary.add_entry(word)
    kenlm = import_extra("flashlight.lib.text.decoder.kenlm", "beam")
    with tempfile.TemporaryDirectory(prefix="w2v-") as folder:
        source = str(Path(file).expanduser()) if is_kenlm_binary(file) else _tidied(file, folder)
        try:
            return kenlm.KenLM(source, dictionary)
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[-200:]
            raise W2VError(f"KenLM cannot load {file}: {cause} Build the model again.") from error


def _tidied(file: str, folder: str) -> str:
    """A copy in the one layout that KenLM takes: not gzipped, with tabs and plain line ends."""
    path, counts = Path(folder, "lm.arpa"), []
    with path.open("w", encoding="utf-8") as out:
        out.write(" " * 255 + "\n")  # room for the counts
        for order, ngrams in itertools.groupby(read_arpa(file), lambda ngram: len(ngram.words)):
            out.write(f"\n\\{order}-grams:\n")
            counts.append(0)
            for words, probability, backoff in ngrams:
                ending = f"\t{backoff}\n" if backoff else "\n"
                out.write(f"{probability}\t{' '.join(words)}{ending}")
                counts[-1] += 1
        if len(counts) == 1:  # KenLM wants at least two orders
            out.write("\n\\2-grams:\n")
            counts.append(0)
        out.write("\n\\end\\\n")
        out.seek(0)
        out.write("\\data\\\n" + "".join(f"ngram {n}={c}\n" for n, c in enumerate(counts, 1)))
    return str(path)


def _kenlm_words(file: str) -> dict[str, str]:
    """A binary model ends with its words, from <unk> on, each closed by a zero byte."""
    with Path(file).expanduser().open("rb") as stream:
        stream.seek(max(0, stream.seek(0, 2) - (1 << 26)))
        _, found, rest = stream.read().rpartition(b"<unk>\0")
    require(found, f"{file} does not list its words. Build it again without -v, or give the ARPA.")
    return {fold(word): word for word in rest.decode(errors="replace").split("\0") if word}
