"""The conformance suite: rules 1 to 4 of docs/contributing/architecture.md, for any task."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from w2v.data.batch import Batch, Example, collate
from w2v.data.demo import speak
from w2v.data.utterance import Accept, Utterance
from w2v.errors import W2VError
from w2v.tasks.base import Loss, Task, call_after_update, summary_of
from w2v.training.step import to_host
from w2v.utils.settings import SAMPLE_RATE

_TEXT = "ONE TWO"
_LONGEST_TRIED = 60 * SAMPLE_RATE


class ConformanceError(W2VError, AssertionError):
    """A task breaks a rule."""


def check_task(task: Task, *, couples_utterances: bool = False, text: str = _TEXT) -> None:
    """Raise an AssertionError that names the first rule that the task or its encoder breaks.

    It runs a copy of the task on generated speech, so give it a small encoder.
    `couples_utterances` is for a loss that is no sum over utterances, such as one with a
    quantiser's term or negatives from the whole batch. `text` is every utterance's transcript,
    and their labels are "0" and "1".
    """
    if not isinstance(task, Task):
        raise ConformanceError("check_task takes a task with its encoder: MyTask(config, encoder).")
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        suite = _Suite(copy.deepcopy(task).cpu(), text)
        checks: list[tuple[str, Callable[[], None]]] = [
            ("Rule 1, length limits are derived", suite.admission_is_having_a_term),
            ("Rule 2, a loss is a masked sum and a count", suite.every_batch_has_a_loss),
            ("An update can be made", suite.take_an_update),
            ("Rule 2, forward changes no state", suite.forward_can_be_replayed),
            ("Rule 3, padding changes nothing", suite.layers_ignore_batch_mates),
            ("Rule 3, padding changes nothing", suite.loss_ignores_padding),
            ("Rule 4, draws come from the plan", suite.preparing_uses_its_generator),
            ("A summary has the loss", suite.summary_has_the_loss),
            ("An encoder keeps its contract", suite.causal_means_no_future),
            ("An encoder keeps its contract", suite.masks_hide),
        ]
        if not couples_utterances:
            checks.append(("Rule 3, padding changes nothing", suite.batch_is_a_sum))
        for rule, check in checks:
            try:
                check()
            except ConformanceError as error:
                raise ConformanceError(f"{rule}: {error}") from error.__cause__


class _Suite:
    def __init__(self, task: Task, text: str) -> None:
        self.task = task
        self.text = text
        utterances = [Utterance(name, f"{name}.wav", text, label=name) for name in "01"]
        if vocabulary := task.build_vocabulary(utterances):
            task.set_vocabulary(vocabulary)
        self.shortest = self._shortest_admitted()
        stride = task.model.geometry.stride
        self.usual = [self.shortest + more * stride + 37 for more in (41, 0, 9, 22)]
        field = task.model.geometry.receptive_field
        edges = (0, 1, field - 1, field, self.shortest - 1, self.shortest, self.shortest + stride)
        self.edges = sorted(set(edges))

    def admission_is_having_a_term(self) -> None:
        for samples in [*self.edges, *self.usual]:
            verdict = self.task.admit(self._utterance(0), samples)
            promised = verdict.terms if isinstance(verdict, Accept) else 0
            count = int(self._loss(self._batch([samples])).count)
            _expect(
                count == promised and (count > 0) == isinstance(verdict, Accept),
                f"for {samples} samples, admit gives {verdict} and the loss counts {count} terms.",
            )
            _expect(
                not self.task.admits_by_length
                or self.task.admit(Utterance("", ""), samples) == verdict,
                "admit looks at the utterance, so set admits_by_length = False.",
            )

    def every_batch_has_a_loss(self) -> None:
        shapes = None
        for lengths in [[], *([samples] for samples in self.edges), self.edges + self.usual]:
            loss = self._loss(self._batch(lengths))
            what = f"for a batch of lengths {lengths}"
            _expect(loss.sum.ndim == 0 == loss.count.ndim, "the sum and count must be scalars.")
            _expect(loss.sum.isfinite(), f"{what}, the sum is {loss.sum.item()}.")
            _expect(loss.count or loss.sum == 0, f"{what}, there are no terms but a sum.")
            _expect(loss.sum.requires_grad, f"{what}, the sum has no gradient.")
            finite = all(gradient.isfinite().all() for gradient in self._gradients(loss.sum))
            _expect(finite, f"{what}, a gradient is not finite. A mask does not stop a NaN.")
            sizes = {name: value.shape for name, value in loss.totals().items()}
            shapes = shapes or sizes
            _expect(sizes == shapes, f"{what}, the metrics are {sizes}, but with no rows {shapes}.")

    @torch.no_grad()
    def take_an_update(self) -> None:
        """The later checks then see a teacher that differs from its student."""
        sums = to_host(self._loss(self._batch(self.usual)).totals())
        with _explained("parameter_groups, group_rate or after_update"):
            for group, weights in self.task.parameter_groups().items():
                self.task.group_rate(group, 1)
                for weight in weights:
                    weight.add_(torch.randn_like(weight), alpha=1e-3)
            call_after_update(self.task, 1, sums)

    def forward_can_be_replayed(self) -> None:
        batch = self._batch(self.usual)
        before = copy.deepcopy(self.task.state_dict())
        sums = []
        for _ in range(2):
            torch.default_generator.manual_seed(1)  # as the trainer does for each update
            sums.append(self._loss(batch).sum)
        for name, weight in self.task.state_dict().items():
            _expect(torch.equal(weight, before[name]), f"{name} changes. Do that in after_update.")
        _expect(
            _near(sums[0], sums[1], 1e-6), f"a replay gives {sums[1].item()}, not {sums[0].item()}."
        )

    @torch.no_grad()
    def layers_ignore_batch_mates(self) -> None:
        model = self.task.eval().model
        batch = self._batch(self.usual)
        together = model.layers(model.layer_names(), batch.waveforms, batch.lengths)
        for row, samples in enumerate(self.usual):
            alone = model.layers(model.layer_names(), batch.waveforms[row : row + 1, :samples])
            for name, x in alone.items():
                frames = model.layer_geometry(name).frames(samples)
                shape = (1, frames, model.layer_widths()[name])
                _expect(x.shape == shape, f"layer {name} is {tuple(x.shape)}, and not {shape}.")
                same = not x.is_floating_point() or _near(together[name][row, :frames], x[0], 1e-3)
                _expect(same, f"layer {name} of an utterance differs in a batch.")

    def loss_ignores_padding(self) -> None:
        self.task.eval()
        examples = self._examples([*self.usual * 4, self.shortest])  # 17 rows are padded to 18
        loose = collate(examples, standard_up_to=2 * max(self.usual))
        loose.waveforms.masked_fill_(~loose.lengths.mask(loose.waveforms.shape[1])[..., 0], 0.7)
        sums = self._loss(loose).sum, self._loss(collate(examples)).sum
        _expect(
            _near(sums[0], sums[1], 1e-4),
            f"empty rows and junk in the padding take the sum from {sums[1].item()} to "
            f"{sums[0].item()}.",
        )

    def batch_is_a_sum(self) -> None:
        self.task.eval()
        examples = self._examples(self.usual)
        together = self._loss(collate(examples)).sum
        alone = torch.stack([self._loss(collate([example])).sum for example in examples]).sum()
        hint = "If the loss is meant to couple them, pass couples_utterances=True."
        _expect(
            _near(together, alone, 1e-4),
            f"a batch gives {together.item()}, and its utterances alone {alone.item()}. {hint}",
        )
        ours, theirs = (
            torch.cat([gradient.flatten() for gradient in self._gradients(total)])
            for total in (together, alone)
        )
        _expect(_near(ours, theirs, 1e-3), f"its utterances alone give other gradients. {hint}")

    def preparing_uses_its_generator(self) -> None:
        first, second = (self._examples(self.usual[:1])[0] for _ in range(2))
        same = np.array_equal(first.audio, second.audio) and all(
            np.array_equal(values, second.extras[name]) for name, values in first.extras.items()
        )
        _expect(same, "prepare gives other draws for the same generator. Draw from its rng alone.")

    def summary_has_the_loss(self) -> None:
        self.task.eval()
        batch = self._batch(self.usual)
        with torch.no_grad(), _explained("evaluate or summarise"):
            for sums in (self._loss(batch).totals(), self.task.evaluate(batch, 1)):
                loss = summary_of(self.task, to_host(sums)).get("loss", np.nan)
                _expect(np.isfinite(loss), "summarise must give a finite value named loss.")

    @torch.no_grad()
    def causal_means_no_future(self) -> None:
        model = self.task.eval().model
        if not model.causal:
            return
        noise = 0.1 * torch.randn(2, model.geometry.samples(200))
        shared = model.geometry.samples(100)
        noise[1, :shared] = noise[0, :shared]
        first, second = model(noise).c
        change = (first - second).float().abs().mean(1)  # [200]
        # A norm over time moves all frames a little, and that is allowed.
        allowed = 2 * change[:80].max() + 0.1 * change[120:].mean() + 1e-6
        _expect(change[99] <= allowed, "c depends on the frames after it, so set causal = False.")

    @torch.no_grad()
    def masks_hide(self) -> None:
        model = self.task.eval().model
        masks = []

        def note(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            masks.append(arguments[2] if len(arguments) > 2 else named.get("mask"))

        batch = self._batch(self.usual)
        with model.register_forward_pre_hook(note, with_kwargs=True):
            self._loss(batch)
        if any(mask is not None for mask in masks):
            plain = model(batch.waveforms, batch.lengths).c
            hidden = model(batch.waveforms, batch.lengths, torch.ones(plain.shape[:2]).bool()).c
            _expect(not torch.equal(plain, hidden), "the task gives a mask that encode ignores.")

    def _shortest_admitted(self) -> int:
        def admitted(samples: int) -> bool:
            return isinstance(self.task.admit(self._utterance(0), samples), Accept)

        high = 1
        while not admitted(high):
            _expect(high < _LONGEST_TRIED, "admit rejects every length up to a minute.")
            high += high // 4 + 1
        return next(samples for samples in range(high * 3 // 4, high + 1) if admitted(samples))

    def _utterance(self, number: int) -> Utterance:
        return Utterance(f"u{number}", "", self.text, label=str(number % 2))

    def _examples(self, lengths: Sequence[int]) -> list[Example]:
        examples = []
        for number, samples in enumerate(lengths):
            audio = speak(["ONE", "SIX"], number % 8, np.random.default_rng(number))[1500:]
            utterance = self._utterance(number)
            rng = np.random.default_rng(number)
            with _explained(f"prepare, for {samples} samples,"):
                example = self.task.prepare(utterance, np.resize(audio, samples), rng)
            if not isinstance(example, Example):
                raise ConformanceError(f"prepare gives {example} for an utterance without a path.")
            examples.append(example)
        return examples

    def _batch(self, lengths: Sequence[int]) -> Batch:
        return collate(self._examples(lengths))

    def _loss(self, batch: Batch) -> Loss:
        lengths = [len(example.audio) for example in batch.examples]
        hint = "" if lengths else " (`self.dummy_batch(batch)` gives it a row)"
        with _explained(f"forward, for a batch of lengths {lengths}{hint},"):
            loss = self.task(batch, 1)
        _expect(isinstance(loss, Loss), "forward must return a w2v.Loss.")
        tensors = all(isinstance(value, Tensor) for value in loss.totals().values())
        _expect(tensors, "a Loss's sum, count and metrics must be tensors.")
        return loss

    def _gradients(self, total: Tensor) -> Sequence[Tensor]:
        weights = [weight for weight in self.task.parameters() if weight.requires_grad]
        return torch.autograd.grad(total, weights, materialize_grads=True)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except ConformanceError:
        raise
    except Exception as error:
        raise ConformanceError(f"{what} raises {error!r}") from error


def _expect(condition: Any, problem: str) -> None:
    if not condition:
        raise ConformanceError(problem)


def _near(actual: Tensor, expected: Tensor, relative: float) -> bool:
    return bool((actual - expected).abs().max() <= relative * expected.abs().max() + 1e-9)
