"""A small classifier of the labels 0 and 1."""

import torch

from tests.helpers import SMALLEST
from w2v.models import model_config
from w2v.tasks import build_task, task_config


def make_classifier(model, **settings):
    torch.manual_seed(0)
    config = task_config({"name": "classify"} | settings)
    task = build_task(config, model_config({"name": model} | SMALLEST[model]))
    task.set_vocabulary({"outputs": ["0", "1"], "by_folder": False})
    torch.nn.init.normal_(task.readout.head.output.weight)  # zeros would hide mistakes
    return task
