"""Reading an utterance, or a crop of it, as checked mono samples at 16 kHz."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np
import soundfile as sf

from w2v.data.audio.opener import AudioFile, open_audio
from w2v.data.audio.recording import (
    BadAudio,
    Container,
    Header,
    Recording,
    Understated,
    corrupt,
    inspect,
    unreadable,
)
from w2v.data.audio.resample import ratio, resample_span
from w2v.data.audio.sndfile import SoundRecording, open_sound
from w2v.data.utterance import OUT_OF_MEMORY, Member, Reject, Utterance
from w2v.errors import W2VError
from w2v.utils.settings import SAMPLE_RATE

LARGEST_SAMPLE = 2.0**31  # floats that hold 32-bit integers unscaled are still audio
_CANCELLED = 0.01  # a mix-down with under this share of a channel's range is silent

Result = TypeVar("Result")


def read_header(path: str, member: Member | None = None) -> Header:
    """A recording's rate and channels, and the length that its stream really has."""
    with _opened(path, member) as audio:
        return header_of(audio)


def header_of(audio: AudioFile) -> Header:
    def checked_header(recording: Recording) -> Header:
        recording.check_end()
        return recording.header._replace(seekable=False) if audio.is_deflated else recording.header

    return _with_recording(audio, checked_header)


def read_audio(utterance: Utterance, crop: int | None = None, start: int = 0) -> np.ndarray:
    """All of an utterance, or at most `crop` samples from sample `start`, both at 16 kHz.

    A crop that would pass the end moves back. Raises BadAudio with the reason for anything that
    must not reach a model.
    """
    with _opened(utterance.path, utterance.member) as audio:
        return _with_recording(audio, lambda opened: _read(opened, utterance, crop, start))


def read_or_reject(
    utterance: Utterance, crop: int | None = None, start: int = 0
) -> np.ndarray | Reject:
    """`read_audio`, tried twice because network file systems fail now and then."""
    for _ in range(2):
        try:
            return read_audio(utterance, crop, start)
        except BadAudio as error:
            reason = str(error)
    return Reject(reason)


@contextmanager
def _opened(path: str, member: Member | None) -> Iterator[AudioFile]:
    try:
        with open_audio(path, member) as audio:
            yield audio
    except OSError as error:
        raise unreadable(error) from error


def _with_recording(audio: AudioFile, job: Callable[[Recording], Result]) -> Result:
    """Do `job` through libsndfile where that is exact, and otherwise through FFmpeg."""
    try:
        container = inspect(audio.file, audio.size)
        sound = open_sound(audio, container)
        if sound is not None:
            with sound, suppress(Understated):
                return job(SoundRecording(sound, audio.file, container))
        return job(_open_with_ffmpeg(audio, container))
    except sf.LibsndfileError as error:
        raise corrupt(error.error_string.strip()) from error
    except (BadAudio, OSError, W2VError):
        raise
    except MemoryError as error:
        raise BadAudio(OUT_OF_MEMORY) from error
    except Exception as error:  # one file that surprises a decoder must not end a long job
        raise BadAudio(f"crashes the reader: {type(error).__name__}: {error}") from error


def _open_with_ffmpeg(audio: AudioFile, container: Container) -> Recording:
    try:
        from w2v.data.audio.ffmpeg import FFmpegRecording  # PyAV is large, and often not needed
    except ImportError as error:
        kind = "needs PyAV" if container.is_audio else "not audio"
        raise BadAudio(
            f"{kind}: libsndfile cannot read it, and PyAV does not load ({error}). "
            "Run: pip install av"
        ) from error
    return FFmpegRecording(audio, container)


def _read(recording: Recording, utterance: Utterance, crop: int | None, start: int) -> np.ndarray:
    """A slice of the whole file at 16 kHz, of which only what it depends on is decoded."""
    header = recording.header
    if header.starts_past_the_end(utterance):
        recording.check_end()
    samples = header.samples(utterance)
    wanted = samples if crop is None else min(crop, samples)
    if not wanted:
        raise BadAudio("empty: the segment has no samples")
    scale = float(ratio(header.rate))
    total = header.samples(Utterance("", ""))
    # `first` and `wanted` count samples at 16 kHz. `core` is that span in the file's frames.
    first = min(round(utterance.sound_offset * header.rate * scale), total - samples)
    first += min(start, samples - wanted)
    core = (round(first / scale), round((first + wanted) / scale))
    read: Callable[[int, int], np.ndarray]
    read = functools.partial(_read_mono, recording, utterance.channel, core)
    rate = header.rate
    if utterance.via_rate and utterance.via_rate < min(rate, SAMPLE_RATE):
        read = functools.partial(resample_span, read, rate, utterance.via_rate)
        rate = utterance.via_rate
    return resample_span(read, rate, SAMPLE_RATE, first, first + wanted)


def _read_mono(
    recording: Recording, channel: int | None, core: tuple[int, int], start: int, stop: int
) -> np.ndarray:
    """Checked frames `start` to `stop`. Those outside `core` only feed the resampling filter."""
    header = recording.header
    stop = min(stop, header.frames)
    parts = []
    channel_range = 0.0
    for block in recording.blocks(start, stop):  # [n, channels]
        if channel is None and header.channels > 1:
            with np.errstate(all="ignore"):  # NaN and overflow are reported below
                parts.append(_mix_down(block))
                channel_range = max(channel_range, float(np.ptp(block[::31, 0])))
        else:
            parts.append(np.ascontiguousarray(block[:, channel or 0]))
    audio = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.float32), *parts])
    if len(audio) < stop - start or not len(audio):
        raise corrupt(f"{len(audio)} of {stop - start} samples could be read")
    span = f"from {core[0] / header.rate:.2f} s to {core[1] / header.rate:.2f} s"
    low, high = float(audio.min()), float(audio.max())
    if not math.isfinite(high - low):
        raise BadAudio(f"not finite: NaN or Inf {span}")
    if max(-low, high) > LARGEST_SAMPLE:
        raise BadAudio(f"absurd scale: samples reach {max(-low, high):.3g} {span}")
    if high - low < _CANCELLED * channel_range:
        raise BadAudio(
            f"silent mix-down: the channels are in opposite phase and cancel {span}. "
            "Choose one with a channel column in a list"
        )
    inner = audio[max(0, core[0] - start) : core[1] - start]
    if len(inner) > 1 and inner[0] == inner[-1] and (inner == inner[0]).all():
        raise BadAudio(f"constant: every sample is {inner[0]:g} {span}")
    return audio


def _mix_down(block: np.ndarray) -> np.ndarray:
    """Column by column: a matrix product would start BLAS threads in every loader worker."""
    mono = block[:, 0] + block[:, 1]
    for channel in range(2, block.shape[1]):
        mono += block[:, channel]
    mono /= block.shape[1]
    return mono


def length_of(recording: Utterance) -> int:
    """In samples, by its header. It is 0 if that cannot be read."""
    with contextlib.suppress(BadAudio):
        return read_header(recording.path, recording.member).samples(recording)
    return 0
