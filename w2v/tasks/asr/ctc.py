"""Connectionist temporal classification, with wav2letter's conventions for tokens and loss."""

import itertools
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v.data.batch import Batch, Example
from w2v.data.utterance import Reject, Utterance
from w2v.decoding.search import Search, SearchOptions, greedy_search
from w2v.models.recogniser import Recogniser
from w2v.ops.lengths import Lengths
from w2v.tasks.asr.recognition import (
    FinetuningConfig,
    FinetuningTask,
    SearchDefaults,
)
from w2v.tasks.base import Loss, Sums, Vocabulary
from w2v.text.error_rates import Errors
from w2v.text.lexicon import read_tokens
from w2v.text.tokens import Tokens
from w2v.text.transcripts import listing, unspoken
from w2v.utils.log import counted
from w2v.utils.settings import check_choice, check_range, setting

logger = logging.getLogger(__name__)


@dataclass
class CtcConfig(FinetuningConfig):
    name: str = "ctc"
    tokens: str | None = setting(
        None,
        "a file of tokens; null: the transcripts' letters, or the lexicon's tokens",
        role="input",
        alias="tokens",
    )
    word_separator: str = setting("|", "the token between words", role="token")
    surround: str = setting("", "a token for both ends of each transcript", role="token")
    final_separator: bool = setting(False, "the word separator follows the last word too")
    replabel: int = setting(0, "adds this many tokens that repeat the one before")
    onorm: str = setting(
        "target", "divide an utterance's loss by its target or input length, or none"
    )
    sqnorm: bool = setting(False, "by the square root of that length instead")
    consistency: float = setting(
        0.0, "weight of the disagreement between two masked views of the head's input; 0: one view"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("task", self, "onorm", ("none", "input", "target"))
        check_range("task", self, "replabel", at_least=0, below=10)
        check_range("task", self, "consistency", at_least=0)


class CtcTask(FinetuningTask):
    config: CtcConfig
    lm_weights = (0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0)  # on log10 scores
    word_scores = (-6.0, -4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0, 6.0)
    output_settings = ("word_separator", "surround", "replabel")

    @classmethod
    def search_defaults(cls, recogniser: Recogniser) -> SearchDefaults:
        # A head on a frozen encoder spells by ear, so the right word is often far down the beam.
        if recogniser.task_settings.get("recipe") == "frozen":
            return SearchDefaults(lm_weight=2.5, beam=300, prior_weight=0.6)
        return SearchDefaults()

    @classmethod
    def decoder(cls, vocabulary: Vocabulary, options: SearchOptions) -> Search:
        tokens = Tokens.of(vocabulary)
        if not (options.lm or options.lexicon or options.hotwords):
            return greedy_search(tokens)
        from w2v.decoding.beam_search import BeamSearch  # it needs the extra `beam`

        return BeamSearch(tokens, options)

    @classmethod
    def token_names(cls, vocabulary: Vocabulary) -> list[str]:
        tokens = Tokens.of(vocabulary)
        return [name for name in tokens.names if name != tokens.separator]

    @classmethod
    def output_names(cls, vocabulary: Vocabulary) -> list[str]:
        return vocabulary["tokens"]["names"]

    def reads_validation_text(self) -> bool:
        """Otherwise a letter that only validation has would get its utterance rejected."""
        return True

    def allows_units(self, vocabulary: Vocabulary) -> bool:
        if not self.config.tokens:
            return True
        listed = read_tokens(self.config.tokens, self.config.encoding)
        return Tokens.of(vocabulary).are_among(itertools.chain(*listed))

    def build_vocabulary(self, utterances: Iterable[Utterance]) -> Vocabulary:
        config = self.config
        listed = read_tokens(config.tokens, config.encoding) if config.tokens else None
        names = [row[0] for row in listed or []]
        known = Tokens.of(self.inherited) if self.inherited else None
        if known:
            names += [name for label, name in enumerate(known.names) if label != known.blank]
        stats, lexicon = self.read_text(
            utterances, names, config.word_separator, known.lexicon if known else None
        )
        # Commonest first, so that greedy decoding picks it among words that sound alike.
        lexicon = dict(sorted(lexicon.items(), key=lambda entry: -stats.words[entry[0]]))
        facts: Vocabulary = {"upper_case": stats.upper_case, "digest": stats.digest}
        if known and self.inherited:
            tokens = known.extended(stats, listed, lexicon)
            facts["upper_case"] = self.inherited["upper_case"]
            self.announce_growth(len(known.names), tokens.names[len(known.names) :], "token")
        else:
            spelling = (config.word_separator, config.surround, config.replabel)
            tokens = Tokens.build(stats, listed, lexicon, *spelling)
        words = counted(len(stats.words), "different word")
        logger.info(f"{len(tokens.names)} tokens, for {words}: {listing(tokens.names)}")
        for warning in [*tokens.mismatches(stats), *unspoken(tokens.uses(stats), stats.normalise)]:
            logger.warning(warning)
        return tokens.stored() | facts

    def rebuild_vocabulary(self, stored: Vocabulary, utterances: Iterable[Utterance]) -> Vocabulary:
        """A run goes on spelling words by the rule that it began with."""
        rebuilt = super().rebuild_vocabulary(stored, utterances)
        tokens = replace(Tokens.of(rebuilt), longest_first=Tokens.of(stored).longest_first)
        return rebuilt | tokens.stored()

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        super().set_vocabulary(vocabulary)
        self.tokens = Tokens.of(vocabulary)
        self.views = 2 if self.config.consistency else 1

    def spelling(self, word: str) -> list[str]:
        return next(iter(self.tokens.spellings(word)), [])

    def fewest_frames(self, words: list[str]) -> int | Reject:
        for word in words:
            if not self.tokens.spellings(word):
                return Reject(f"word not in the lexicon: {word!r}")
            if unknown := self.tokens.unknown(word):
                if unknown[0] == self.tokens.separator:
                    return Reject(f"word separator in the text: {word!r}; see task.word_separator")
                return Reject(f"unknown token: {unknown[0]!r} in {word!r}")
        return _shortest_path(self.labels(words))

    def labels(self, words: list[str]) -> list[int]:
        return self.tokens.encode(words)

    def forward(self, batch: Batch, update: int) -> Loss:
        """With two views, each also learns the other's outputs: CR-CTC (Yao et al., 2024)."""
        batch = batch if batch.examples else self.dummy_batch(batch)
        (loss, logits), *others = self.run_views(batch, update)
        if not others:
            return loss
        other, other_logits = others[0]
        a, b = (x.float().log_softmax(2) for x in (logits, other_logits))
        # The mean of the two KL divergences. In each, the other view is a fixed target.
        apart = (b.exp().detach() * (b.detach() - a) + a.exp().detach() * (a.detach() - b)) / 2
        real = self.readout.geometry.lengths(batch.lengths).mask(a.shape[1])[: len(a)]
        weights = self._weights(batch).to(a.device, non_blocking=True)
        disagreement = (apart.where(real, 0.0).sum((1, 2)) * weights).sum()
        total = (loss.sum + other.sum) / 2 + self.config.consistency * disagreement
        return Loss(total, loss.count, loss.metrics)

    def criterion(self, hidden: Tensor, frames: Lengths, batch: Batch) -> tuple[Loss, Tensor]:
        logits = self._one_blank(self.readout.head.output(hidden)[: len(batch.examples)])
        scores = logits.float().log_softmax(2).transpose(0, 1)
        inputs, targets = self._lengths(batch)
        rows = [example.labels or [] for example in batch.examples]
        if self.config.final_separator:
            rows = list(map(self._with_separator, rows, inputs.tolist()))
        losses = self._losses(scores, rows, inputs)
        if self.inherited and self.tokens.separator and not self.config.final_separator:
            # A kept head may have learnt to end on a separator, which is no error.
            ended = list(map(self._with_separator, rows, inputs.tolist()))
            either = -torch.logaddexp(-losses, -self._losses(scores, ended, inputs))
            differs = torch.tensor([a != b for a, b in zip(rows, ended, strict=True)])
            losses = either.where(differs.to(logits.device, non_blocking=True), losses)
        usable, weights, total = (
            values.to(logits.device, non_blocking=True)
            for values in (targets > 0, self._weights(batch), targets.sum())
        )
        metrics = {"nats": (losses.detach() * usable).sum(), "tokens": total}
        return Loss((losses * weights).sum(), usable.sum(), metrics), logits

    def hypotheses(self, logits: list[np.ndarray]) -> list[list[str]]:
        paths = (row.argmax(1).tolist() for row in logits)
        return [[span.text for span in self.tokens.words(path)] for path in paths]

    def count_tokens(self, examples: list[Example], logits: list[np.ndarray]) -> dict[str, int]:
        paths = [row.argmax(1).tolist() for row in logits]
        outputs = [[label for label, *_ in self.tokens.emitted(path)] for path in paths]
        errors = Errors()
        for example, labels in zip(examples, outputs, strict=True):
            errors.add(example.labels or [], labels)
        last_tokens = [self.tokens.names[labels[-1]] for labels in outputs if labels]
        return {
            "token_errors": errors.count,
            "final_tokens": len(last_tokens),
            "final_separators": last_tokens.count(self.tokens.separator),
            "blanks": sum(path.count(self.tokens.blank) for path in paths),
            "frames": sum(map(len, paths)),
        }

    def summarise(self, sums: Sums) -> dict[str, float]:
        values = {"loss": sums["nats"] / sums["tokens"] / math.log(2)}
        if "words" in sums:
            values |= self.error_rates(sums)
            values["ter"] = 100 * sums["token_errors"] / sums["tokens"]
            values["blank_share"] = sums["blanks"] / sums["frames"]
        return {name: float(value) for name, value in values.items()}

    def _losses(self, scores: Tensor, rows: list[list[int]], frames: Tensor) -> Tensor:
        """[B], from scores [T, B, tokens]. The kernel wants its lengths on the host."""
        labels = torch.tensor(list(itertools.chain(*rows)), dtype=torch.long)
        labels = labels.to(scores.device, non_blocking=True)
        sizes = torch.tensor(list(map(len, rows)))
        return F.ctc_loss(scores, labels, frames, sizes, self.tokens.blank, "none")

    def _with_separator(self, labels: list[int], frames: int) -> list[int]:
        """The labels with a final separator, unless they have one or it would not fit."""
        separator = self.tokens.label(self.tokens.separator)
        if separator is None or labels[-1:] == [separator] or _shortest_path(labels) >= frames:
            return labels
        return [*labels, separator]

    def _lengths(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each example's frames and labels, counted on the host."""
        inputs = [max(1, self.readout.geometry.frames(len(e.audio))) for e in batch.examples]
        return torch.tensor(inputs), torch.tensor([len(e.labels or []) for e in batch.examples])

    def _weights(self, batch: Batch) -> Tensor:
        """[B]: the weight of each example's loss, which is 0 if it has no labels."""
        inputs, targets = self._lengths(batch)
        sizes = {"none": torch.ones_like(inputs), "input": inputs, "target": targets}
        power = 0.5 if self.config.sqnorm else 1
        return (targets > 0) / sizes[self.config.onorm].clamp(min=1) ** power

    def _one_blank(self, logits: Tensor) -> Tensor:
        """A converted model may have learnt <s> as its blank, whichever token its files name."""
        silent = self.tokens.silent
        if not self.inherited or len(silent) == 1:
            return logits
        merged = logits.float().clone()
        blank = torch.stack([merged[..., label] for label in silent]).logsumexp(0)
        for label in silent:
            merged[..., label] = blank if label == self.tokens.blank else -1e4
        return merged


def _shortest_path(labels: list[int]) -> int:
    """In frames. CTC needs a blank between two equal labels."""
    return len(labels) + sum(a == b for a, b in itertools.pairwise(labels))
