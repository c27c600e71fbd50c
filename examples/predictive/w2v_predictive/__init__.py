"""Importing this adds task=predictive, model=recurrent and the preset model=recurrent_tiny."""

from pathlib import Path

import w2v
from w2v_predictive.encoder import Recurrent, RecurrentConfig
from w2v_predictive.task import PredictiveConfig, PredictiveTask

w2v.register_task("predictive", PredictiveConfig, PredictiveTask)
w2v.register_model("recurrent", RecurrentConfig, Recurrent, Path(__file__).parent / "presets")
