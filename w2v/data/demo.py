"""The demo corpus: number words from a small formant synthesiser, in LibriSpeech's layout."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import soundfile as sf

from w2v.utils.cache import cache_folder
from w2v.utils.files import write_error
from w2v.utils.settings import SAMPLE_RATE

VOICES = 8
UTTERANCES_PER_VOICE = 30
_HOP = 80  # samples between the synthesiser's control points
# Each sound: three formants in Hz, loudness of voice and of noise, and the noise's centre in Hz.
_SOUNDS = {
    "_": (500, 1500, 2500, 0.0, 0.0, 3000),
    "i": (280, 2250, 2950, 1.0, 0.0, 3000),
    "I": (400, 1950, 2550, 1.0, 0.0, 3000),
    "e": (550, 1800, 2500, 1.0, 0.0, 3000),
    "a": (740, 1150, 2450, 1.0, 0.0, 3000),
    "A": (620, 1200, 2400, 1.0, 0.0, 3000),
    "o": (500, 850, 2400, 1.0, 0.0, 3000),
    "u": (310, 880, 2250, 1.0, 0.0, 3000),
    "w": (300, 650, 2200, 0.6, 0.0, 3000),
    "r": (380, 1150, 1500, 0.7, 0.0, 3000),
    "n": (260, 1500, 2600, 0.3, 0.0, 3000),
    "v": (250, 1100, 2200, 0.25, 0.05, 3500),
    "z": (260, 1500, 2600, 0.25, 0.2, 5500),
    "s": (320, 1500, 2600, 0.0, 0.3, 6000),
    "f": (340, 1100, 2200, 0.0, 0.08, 3500),
    "T": (320, 1350, 2600, 0.0, 0.06, 6800),
    "t": (350, 1700, 2600, 0.0, 0.3, 4200),
    "k": (300, 1950, 2700, 0.0, 0.3, 2000),
}
_WORDS = {
    "ZERO": "zIro",
    "ONE": "wAn",
    "TWO": "_tu",
    "THREE": "Tri",
    "FOUR": "for",
    "FIVE": "faIv",
    "SIX": "sI_ks",
    "SEVEN": "sevAn",
    "EIGHT": "eI_t",
    "NINE": "naIn",
}


def demo_corpus() -> Path:
    """The corpus's folder in the cache, generated on first use."""
    folder = cache_folder() / "demo-v1"
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            scratch = Path(tempfile.mkdtemp(dir=folder.parent))
            write_demo(scratch)
        except OSError as error:
            raise write_error(folder, error) from error
        except sf.LibsndfileError as error:  # libsndfile reports a full disk this way
            raise write_error(folder, OSError(error.error_string.rstrip("."))) from error
        try:
            scratch.rename(folder)
        except OSError:  # another process was first, with the same files
            shutil.rmtree(scratch)
    return folder


def write_demo(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for voice in range(VOICES):
        speaker = folder / f"voice{voice}"
        speaker.mkdir()
        transcripts = []
        for take in range(UTTERANCES_PER_VOICE):
            words = list(rng.choice(list(_WORDS), size=rng.integers(3, 10)))
            name = f"voice{voice}-{take:04d}"
            sf.write(speaker / f"{name}.flac", speak(words, voice, rng), SAMPLE_RATE)
            transcripts.append(f"{name} {' '.join(words)}\n")
        (speaker / f"voice{voice}.trans.txt").write_text("".join(transcripts))

    degenerate = folder / "degenerate"
    degenerate.mkdir()
    word = speak(["ONE"], 0, rng)
    sf.write(degenerate / "too-short.wav", word[2000:2400], SAMPLE_RATE)
    sf.write(degenerate / "silent.wav", np.zeros(SAMPLE_RATE), SAMPLE_RATE)
    sf.write(degenerate / "nan.wav", np.append(word, [np.nan]), SAMPLE_RATE, "FLOAT")
    (degenerate / "empty.wav").touch()
    (degenerate / "not-audio.wav").write_text("<html>404 Not Found</html>\n")


def speak(words: list[str], voice: int, rng: np.random.Generator) -> np.ndarray:
    """Filter pulses and noise through gliding resonances. Later voices are higher."""
    sounds = "_" + "_".join(_WORDS[word] for word in words) + "_"
    steps = [int(rng.uniform(0.8, 1.3) * (26 if _SOUNDS[s][3] == 1 else 15)) for s in sounds]
    tracks = np.repeat(np.array([_SOUNDS[sound] for sound in sounds]), steps, axis=0)
    glide = np.hanning(9) / np.hanning(9).sum()
    padded = np.pad(tracks, ((4, 4), (0, 0)), mode="edge")
    tracks = np.stack([np.convolve(track, glide, "valid") for track in padded.T], axis=1)

    time = np.arange(len(tracks) * _HOP) / SAMPLE_RATE
    pitch = 95 * 1.13**voice * (1 + 0.1 * np.sin(rng.uniform(2, 5) * time + rng.uniform(0, 6)))
    pulses = np.diff(np.floor(np.cumsum(pitch) / SAMPLE_RATE), prepend=0)

    size = 4 * _HOP
    hertz = np.fft.rfftfreq(size, 1 / SAMPLE_RATE)
    formants = tracks[:, :3, None] * (0.95 + 0.03 * voice)
    tract = (np.array([[1.0], [0.6], [0.3]]) / (1 + ((hertz - formants) / 90) ** 2)).sum(1)
    hiss = np.exp(-(((hertz - tracks[:, 5:]) / 1200) ** 2))

    def spectra(source: np.ndarray) -> np.ndarray:  # [steps, frequencies]
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(source, (0, size)), size)
        return np.fft.rfft(frames[::_HOP][: len(tracks)] * np.hanning(size))

    voiced = spectra(pulses) * tract * tracks[:, 3:4]
    unvoiced = spectra(0.05 * rng.standard_normal(len(time))) * hiss * tracks[:, 4:5]
    audio = np.zeros(len(time) + size)
    for step, frame in enumerate(np.fft.irfft(voiced + unvoiced) * np.hanning(size)):
        audio[step * _HOP : step * _HOP + size] += frame
    audio *= rng.uniform(0.2, 0.7) / np.abs(audio).max()
    return (audio + 5e-4 * rng.standard_normal(len(audio))).astype(np.float32)
