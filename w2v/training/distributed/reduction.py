"""Summing gradients over the ranks, a bucket at a time, while backward is still at work.

DistributedDataParallel says when a bucket is ready. It never sees the task, and never waits: the
sums are awaited only once the ranks have agreed that all are alive and all finished.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from w2v.errors import W2VError
from w2v.training.distributed.process_group import ProcessGroup

_BUCKET_MIB = 25  # DDP's default
_FEWEST_BUCKETS = 4  # the last bucket is sent after backward has ended, so it should be small
_DDP_SETTINGS = inspect.signature(DistributedDataParallel.__init__).parameters


@dataclass
class _Bucket:
    gradients: Tensor  # flat; each weight's `grad` becomes a view of it
    sent: Tensor  # `gradients` itself, or a copy in bf16
    norm: Tensor  # the norm of this rank's gradients, before they are summed
    work: Any = None


class Reducer:
    """For one update: `start`, the last backward if there is one, `send_rest`, and `wait`."""

    def __init__(self, weights: list[Tensor], group: ProcessGroup, half: bool) -> None:
        """`weights` are in about the order that forward uses them. All ranks get rank 0's."""
        self.has_started = False
        self._weights = weights
        self._group = group
        self._half = half
        self._buckets: dict[int, _Bucket] = {}
        self._arrived: set[int] = set()
        self._nodes = [torch.autograd.graph.get_gradient_edge(weight).node for weight in weights]
        for number, node in enumerate(self._nodes):
            node.register_hook(lambda *_, number=number: self._arrived.add(number))

        mib = sum(weight.nbytes for weight in weights) // 2**20
        # Later versions of torch fill a bucket in one kernel, not in one for each weight.
        options: dict[str, Any] = {"batched_grad_copy": True}
        self._channel = group.gradient_channel(weights[0].device)
        with group.waiting():
            self._ddp = DistributedDataParallel(
                _Holder(weights),
                process_group=self._channel,
                gradient_as_bucket_view=True,
                bucket_cap_mb=max(1, min(_BUCKET_MIB, mib // _FEWEST_BUCKETS)),
                **{name: value for name, value in options.items() if name in _DDP_SETTINGS},
            )
            self._ddp.register_comm_hook(None, self._send)
            self._fix_buckets()

    def start(self) -> None:
        """From here on, a bucket is sent as soon as backward has reached all of its weights."""
        if not self.has_started:
            self._arrived.clear()
            self._ddp()
            self.has_started = True

    def send_rest(self) -> Tensor:
        """Sends what backward left out, or failed to reach. Returns this rank's gradient norm."""
        self.start()
        unreached = [w for number, w in enumerate(self._weights) if number not in self._arrived]
        if unreached:
            _Touch.apply(*unreached).backward()
        return torch.stack([bucket.norm for bucket in self._buckets.values()]).norm()

    def wait(self) -> None:
        with self._group.waiting():
            for bucket in self._buckets.values():
                bucket.work.wait()
                if bucket.sent is not bucket.gradients:
                    bucket.gradients.copy_(bucket.sent)
        self.has_started = False

    def close(self) -> None:
        """DDP's C++ part holds this object, so no garbage collection would free either."""
        del self._ddp, self._channel
        self._buckets.clear()

    def _fix_buckets(self) -> None:
        """DDP lays out its buckets by the order of its first backward, so give it a fixed one.

        The order of a real backward could differ after a resume, and so would the rounding.
        """
        for _ in range(2):
            self._buckets.clear()
            self.start()
            for weight in reversed(self._weights):
                _Touch.apply(weight).backward()
            self.wait()

    def _send(self, _: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """The buffers are made at start-up, because DDP cannot recover from a failure here."""
        gradients = bucket.buffer()
        if bucket.index() not in self._buckets:
            # bf16 has fp32's range, so a finite gradient stays finite.
            sent = gradients.bfloat16() if self._half else gradients
            self._buckets[bucket.index()] = _Bucket(gradients, sent, gradients.new_zeros(()))
        buffers = self._buckets[bucket.index()]
        try:
            torch.linalg.vector_norm(gradients, out=buffers.norm)
        except torch.OutOfMemoryError:  # DDP is now broken, so the step must not retry
            raise W2VError(
                "The GPU was full while it sent gradients. Lower trainer.micro_batch_seconds, and "
                "run the same command to resume."
            ) from None
        if buffers.sent is not buffers.gradients:
            buffers.sent.copy_(gradients)
        buffers.work = dist.all_reduce(buffers.sent, group=self._channel, async_op=True)
        unawaited: torch.futures.Future[Tensor] = torch.futures.Future()
        unawaited.set_result(gradients)
        return unawaited


class _Holder(nn.Module):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self) -> None:
        pass


class _Touch(torch.autograd.Function):
    """Its backward reaches the weights and gives them nothing, which takes no kernel."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        return weights[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
