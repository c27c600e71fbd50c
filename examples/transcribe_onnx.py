"""Transcribes 16-bit, 16 kHz mono WAV files with an exported CTC recogniser, without torch or w2v.

w2v export checkpoint=RUN format=onnx out=model.onnx
python transcribe_onnx.py model.onnx a.wav b.wav
"""

import contextlib
import itertools
import json
import shlex
import sys
import unicodedata
import wave

import numpy as np
import onnxruntime

RATE = 16_000


def read(path: str) -> np.ndarray:
    with contextlib.suppress(wave.Error, EOFError), wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) == (RATE, 1, 2):
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
            return samples.astype(np.float32) / 32768
    convert = f"ffmpeg -i {shlex.quote(path)} -ar 16000 -ac 1 -c:a pcm_s16le converted.wav"
    sys.exit(f"{path} is not a 16-bit mono WAV file at 16 kHz. Make one: {convert}")


def best_labels(session: onnxruntime.InferenceSession, about: dict, audio: np.ndarray) -> list[int]:
    """One for each frame. A long recording goes in overlapping windows, as in w2v."""

    def run(samples: np.ndarray) -> list[int]:
        inputs = {"waveforms": samples[None], "lengths": np.array([len(samples)])}
        return session.run(["logits"], inputs)[0][0].argmax(1).tolist()

    stride, field = about["stride"], about["receptive_field"]
    audio = np.pad(audio, (0, max(0, field - len(audio))))
    frames = (len(audio) - field) // stride + 1
    if len(audio) <= about["whole_samples"]:
        return run(audio)[:frames]
    count = -(-len(audio) // about["window_samples"])
    context = about["context_samples"] // stride
    labels = []
    for start, end in itertools.pairwise(frames * n // count for n in range(count + 1)):
        first = max(0, start - context)
        window = run(audio[first * stride : field + (end + context) * stride])
        labels += window[start - first : end - first]
    return labels


def text_of(labels: list[int], vocabulary: dict) -> str:
    """Each label's text has spaces where words end. A number repeats the token before it."""
    pieces: list[str] = []
    for label, _ in itertools.groupby(labels):
        text = vocabulary["texts"][label]
        pieces += pieces[-1:] * text if isinstance(text, int) else [text] if text else []
    joiner = vocabulary["joiner"]
    spellings = (word.strip(joiner) for word in joiner.join(pieces).split())
    words = (unicodedata.normalize("NFC", spelling) for spelling in spellings if spelling)
    return " ".join(vocabulary["words"].get(word, word) for word in words)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
    about = json.loads(session.get_modelmeta().custom_metadata_map["w2v"])
    for path in sys.argv[2:]:
        print(path, text_of(best_labels(session, about, read(path)), about["vocabulary"]), sep="\t")
