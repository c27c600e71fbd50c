"""A plug-in that builds one fault into every rank, as JSON in $FAULT describes it."""

import json
import os
import signal
import time

import torch
import torch.distributed as dist

from w2v.checkpoints.native import Checkpoint
from w2v.tasks import Wav2VecTask

FAULT = json.loads(os.environ["FAULT"])
forward, write_checkpoint = Wav2VecTask.forward, Checkpoint.write


def strikes(update):
    rank = dist.get_rank() if dist.is_initialized() else 0
    if rank != FAULT.get("rank", rank) or update != FAULT["update"]:
        return False
    marker = FAULT.get("once")
    if marker and os.path.exists(marker):
        return False
    if marker:
        open(marker, "x").close()
    return True


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory (injected)")


def a_mistake_in_the_model():
    raise ValueError("injected mistake")


def faulty_forward(self, batch, update):
    loss = forward(self, batch, update)
    kind = FAULT["kind"]
    if kind == "kill in save" or not batch.examples or not self.training or not strikes(update):
        return loss
    if kind == "raise":
        a_mistake_in_the_model()
    elif kind == "stall":
        time.sleep(600)
    elif kind == "nan":
        loss.sum = loss.sum * torch.nan
    elif kind == "unused":  # as LayerDrop leaves a block out
        loss.sum = 0 * self.step_bias.sum() + loss.sum.detach()
    elif kind == "memory in forward" and len(batch.examples) > 1:
        out_of_memory()
    elif kind == "memory" and len(batch.examples) > 1:
        # The last gradient to be computed, so that backward fails with most of its work done.
        first = self.model.encoder.blocks[0].conv.weight
        hook = first.register_hook(lambda _: hook.remove() or out_of_memory())
    elif kind.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[kind])
    return loss


def faulty_write(checkpoint, file):
    write_checkpoint(checkpoint, file)
    if FAULT["kind"] == "kill in save" and strikes(checkpoint.update):
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)


Wav2VecTask.forward, Checkpoint.write = faulty_forward, faulty_write
