"""Transcription in int8 against ONNX Runtime, with a published recogniser on one thread."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from scripts.benchmark.bench import Bench
from scripts.benchmark.scaling import Row, row_of
from scripts.results import PUBLISHED
from w2v.data.audio.read import read_audio
from w2v.inference.scoring import open_scorer
from w2v.inference.transcription import DecodingConfig, Transcriber
from w2v.utils.process import own_process
from w2v.utils.settings import SAMPLE_RATE

_SECONDS = 60


def int8(bench: Bench) -> Iterator[Row]:
    """One utterance at a time, in alternating rounds. Neither tool's launch counts."""
    index = bench.indexes["valid"]
    rows = np.random.default_rng(0).permutation(len(index))
    rows = rows[: 1 + index.samples[rows].cumsum().searchsorted(_SECONDS * SAMPLE_RATE)]
    clips = [read_audio(index[row]) for row in rows]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    config = DecodingConfig(precision="int8", device="cpu")
    with own_process(), open_scorer(f"hf:{PUBLISHED}", config) as scorer:
        transcriber = Transcriber(scorer, config)
        tools = [_onnx_runtime(bench.scratch), lambda clip: transcriber.audio(clip, config)]
        seconds = np.zeros((1 + bench.rounds, len(tools)))  # the first round warms up
        for spent, timed in zip(seconds, [clips[:1], *[clips] * bench.rounds], strict=True):
            for clip in timed:
                for number, tool in enumerate(tools):
                    started = time.process_time()
                    tool(clip)
                    spent[number] += time.process_time() - started
    torch.set_num_threads(threads)
    audio_seconds = sum(map(len, clips)) / SAMPLE_RATE
    speeds = map(statistics.median, (audio_seconds / seconds[1:].T).tolist())
    work = "int8 transcription, audio s/s: ONNX Runtime, then w2v"
    yield row_of(work, next(speeds), next(speeds), style="{:.2f}")


def _onnx_runtime(scratch: Path) -> Callable[[np.ndarray], object]:
    """On transformers' own model, with its matrix products quantised."""
    import onnxruntime
    import transformers
    from onnxruntime.quantization import quantize_dynamic

    model = transformers.Wav2Vec2ForCTC.from_pretrained(PUBLISHED).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = (torch.zeros(1, SAMPLE_RATE),)
        axes = {"input_names": ["audio"], "dynamic_axes": {"audio": {1: "samples"}}}
        torch.onnx.export(model, example, scratch / "exact.onnx", dynamo=False, **axes)  # type: ignore[arg-type]
    quantize_dynamic(scratch / "exact.onnx", scratch / "int8.onnx", op_types_to_quantize=["MatMul"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(scratch / "int8.onnx"), options)
    return lambda audio: session.run(None, {"audio": audio[None]})[0].argmax(2)
