"""Flat-start lattice-free MMI: the transcript's paths against those of all phone sequences."""

import functools
import importlib.util
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from w2v.data.batch import Batch
from w2v.data.utterance import Reject, Utterance
from w2v.decoding.chain import ChainUnits, denominator_of
from w2v.decoding.openfst import read_graph, write_graph
from w2v.decoding.search import Search, SearchOptions
from w2v.errors import require
from w2v.models.recogniser import LOGITS
from w2v.ops.forward_backward import Graph, SharedGraph, each_log_total
from w2v.ops.lengths import Lengths
from w2v.tasks.asr.recognition import FinetuningConfig, FinetuningTask
from w2v.tasks.base import Loss, Sums, Vocabulary
from w2v.text.normalise import Normaliser
from w2v.text.transcripts import TranscriptStats, commonest, listing, unspoken
from w2v.utils.files import write_text
from w2v.utils.log import counted
from w2v.utils.settings import check_choice, check_range, setting

logger = logging.getLogger(__name__)

_LARGEST_OUTPUT = 30.0  # beyond it the denominator's probabilities would leave fp32's range
_MANY_NGRAMS = 100_000
_NOWHERE = np.full(1, -np.inf)
_NO_ARCS = np.zeros(0, int)
_NO_PATH = Graph(np.zeros(1, int), _NOWHERE, _NOWHERE, _NO_ARCS, _NO_ARCS, np.zeros(0))


@dataclass
class LfmmiConfig(FinetuningConfig):
    name: str = "lfmmi"
    units: str = setting("monophone", "monophone or biphone")
    biphone_min_count: float = setting(100.0, "rarer pairs share their phone's pdfs")
    phone_lm_order: int = setting(3, "of the denominator's n-gram, 1 to 4")
    den_graph: str | None = setting(
        None, "LF-MMI's denominator, as an OpenFst file", role="input", alias="den_graph"
    )
    leaky_hmm: float = setting(0.1, "share of the denominator's mass that may jump each frame")
    l2: float = setting(5e-5, "weight of the outputs' squares")
    xent: float = setting(0.025, "weight of a second head's cross-entropy")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("task", self, "units", ("monophone", "biphone"))
        check_range("task", self, "phone_lm_order", at_least=1, below=5)
        check_range("task", self, "biphone_min_count l2 xent", at_least=0)
        check_range("task", self, "leaky_hmm", at_least=1e-8, below=1)


class LfmmiTask(FinetuningTask):
    config: LfmmiConfig
    counts_transcripts = True
    output_settings = ("units",)
    default_layer = LOGITS  # the pseudo-log-likelihoods, for Kaldi's decoders

    @classmethod
    def decoder(cls, vocabulary: Vocabulary, options: SearchOptions) -> Search:
        from w2v.decoding.chain_search import ChainSearch  # it needs the extra `beam`

        units = ChainUnits(**vocabulary["units"])
        return ChainSearch(units, options, Normaliser.of(vocabulary))

    @classmethod
    def token_names(cls, vocabulary: Vocabulary) -> list[str]:
        return vocabulary["units"]["phones"]

    @classmethod
    def export_graph(cls, vocabulary: Vocabulary, out: Path) -> None:
        write_graph(denominator_of(vocabulary), out / "den.fst")
        names = ["<eps>", *ChainUnits(**vocabulary["units"]).pdf_names()]
        write_text(out / "pdfs.txt", "".join(f"{name} {i}\n" for i, name in enumerate(names)))

    @classmethod
    def output_names(cls, vocabulary: Vocabulary) -> list[str]:
        return ChainUnits(**vocabulary["units"]).pdf_names()

    def allows_units(self, vocabulary: Vocabulary) -> bool:
        """A head that was trained on letters cannot go on with a lexicon's phones."""
        return bool(vocabulary["units"]["lexicon"]) or not self.config.lexicon

    def build_vocabulary(self, utterances: Iterable[Utterance]) -> Vocabulary:
        config = self.config
        known = ChainUnits(**self.inherited["units"]) if self.inherited else None
        stats, lexicon = self.read_text(
            utterances, inherited_lexicon=known.lexicon if known else None
        )
        missing = Counter({w: n for w, n in stats.words.items() if lexicon and w not in lexicon})
        problem = f"lexicon lacks {counted(len(missing), 'word')}: {commonest(missing)}"
        least = config.biphone_min_count if config.units == "biphone" else None
        units = ChainUnits.build(stats, lexicon, config.phone_lm_order, least, known)
        require(units.ngrams, f"No transcript can be used, as the {problem}. Add them.")
        sizes = f"{len(units.phones)} phones, {units.pdf_count} pdfs"
        logger.info(f"{sizes}, for {counted(len(stats.words), 'word')}: {listing(units.phones)}")
        for warning in [] if lexicon else unspoken(stats.letters(), stats.normalise):
            logger.warning(warning)
        if len(units.ngrams) > _MANY_NGRAMS and not config.den_graph:
            logger.warning(
                f"The denominator has {len(units.ngrams):,} n-grams, so an update will be slow and "
                "may need gigabytes. Lower task.phone_lm_order, or give a lexicon= of phones."
            )
        if missing:
            logger.warning(f"The {problem}. Their utterances are rejected.")
        vocabulary: Vocabulary = {
            "units": asdict(units),
            "upper_case": stats.upper_case,
            "digest": stats.digest,
        }
        if known:
            self.announce_growth(len(known.phones), units.phones[len(known.phones) :], "phone")
        if config.den_graph:
            graph = read_graph(config.den_graph, units.pdf_count)
            vocabulary["denominator"] = {
                name: column.tolist() for name, column in vars(graph).items()
            }
        return vocabulary | stats.normalise.stored()

    def recount(self, vocabulary: Vocabulary, training: Iterable[Utterance]) -> Vocabulary:
        """Otherwise the denominator and the decoder would know validation's sentences."""
        stats = TranscriptStats.of(training, Normaliser.of(vocabulary))
        units = ChainUnits(**vocabulary["units"]).counted_in(stats)
        if self.inherited:
            units.words = self.inherited["units"]["words"] | units.words
        return vocabulary | {"units": asdict(units)}

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        super().set_vocabulary(vocabulary)
        self.units = ChainUnits(**vocabulary["units"])
        self.denominator = SharedGraph(denominator_of(vocabulary), self.config.leaky_hmm)
        output = self.readout.head.output
        self.xent_output = nn.Linear(output.in_features, output.out_features)
        for weight in (output.weight, self.xent_output.weight):  # a flat start: all pdfs alike
            weight.detach().mul_(0.01)

    def spelling(self, word: str) -> list[str]:
        phones = next(iter(self.units.pronunciations(word)), ())
        return [self.units.phones[phone] for phone in phones]

    def terms(self, frames: int) -> int:
        return frames

    def fewest_frames(self, words: list[str]) -> int | Reject:
        for word in words:
            if self.units.lexicon and word not in self.units.lexicon:
                return Reject(f"word not in the lexicon: {word!r}")
            if not self.units.pronunciations(word):
                return Reject(f"unknown token: {word!r} has one that no training transcript has")
        return sum(min(map(len, self.units.pronunciations(word))) for word in words)

    def labels(self, words: list[str]) -> Graph:
        return self.units.numerator(words)

    def criterion(self, hidden: Tensor, frames: Lengths, batch: Batch) -> tuple[Loss, Tensor]:
        logits = self.readout.head.output(hidden)
        outputs = logits.float()
        scores = outputs.clamp(-_LARGEST_OUTPUT, _LARGEST_OUTPUT)
        graphs = [example.labels or _NO_PATH for example in batch.examples]
        graphs += [_NO_PATH] * (len(scores) - len(graphs))
        numerator, visits = each_log_total(scores, frames.each, graphs)
        denominator, _ = self.denominator.log_total(scores, frames.each)
        # A row without a path is left out of both sums. The denominator alone would lower its pdfs.
        usable = ~(numerator.isneginf() | denominator.isneginf())
        mmi = (denominator.where(usable, 0.0) - numerator.where(usable, 0.0)).sum()
        real = frames.mask(scores.shape[1]) & usable[:, None, None]
        l2 = 0.5 * outputs.where(real, 0.0).square().sum()
        xent = -(visits * self.xent_output(hidden).float().log_softmax(2)).where(real, 0.0).sum()
        total = mmi + self.config.l2 * l2 + self.config.xent * xent
        return Loss(total, real.sum(), {"mmi": mmi.detach(), "xent": xent.detach()}), logits

    def hypotheses(self, logits: list[np.ndarray]) -> list[list[str]] | None:
        if not (search := self._search):
            return None
        return [[span.text for span in search(row, 1.0, 0.0).words] for row in logits]

    def summarise(self, sums: Sums) -> dict[str, float]:
        values = {"loss": sums["mmi"] / sums["count"], "xent": sums["xent"] / sums["count"]}
        return {name: float(value) for name, value in (values | self.error_rates(sums)).items()}

    @functools.cached_property
    def _search(self) -> Search | None:
        """Training works without the decoder's extra, and then logs no WER."""
        installed = importlib.util.find_spec("numba")
        return self.decoder(self.vocabulary, SearchOptions(beam=20)) if installed else None
