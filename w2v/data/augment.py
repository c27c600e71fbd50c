"""Augmentation in the loader: speed perturbation, reverberation, another speaker and noise."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from w2v.data.audio.resample import resample
from w2v.data.index import UNUSABLE, CorpusIndex
from w2v.data.loader import read_crop
from w2v.data.plan import Piece
from w2v.data.selection import Selection, commonest_reason
from w2v.data.utterance import Reject
from w2v.errors import W2VError, require
from w2v.utils.log import counted, duration
from w2v.utils.settings import SAMPLE_RATE, Settings, as_paths, check_range, setting

logger = logging.getLogger(__name__)

NOISE = "augment.noise"
ROOMS = "augment.rooms"
_ROOM_SAMPLES = 2 * SAMPLE_RATE  # of an impulse response; the rest of its tail is left out
_CLIP_DRAWS = 16  # so many failures in a row mean a broken corpus, and not bad luck
_NEIGHBOURS = 256  # rows on either side, among which those of a Parquet row group are sought


@dataclass
class AugmentConfig(Settings):
    noise: Any = setting(None, "a corpus of noise to add in training", common=True, role="corpus")
    noise_prob: float = setting(0.5, "share of the examples that get noise")
    noise_snr: list[float] = setting([0.0, 20.0], "the lowest and highest dB of speech over noise")
    rooms: Any = setting(None, "a corpus of room impulse responses", common=True, role="corpus")
    room_prob: float = setting(0.3, "share of the examples that get a room")
    speaker_prob: float = setting(0.0, "share in which another speaks over up to half of the time")
    speaker_snr: list[float] = setting([-5.0, 5.0], "the lowest and highest dB over that speaker")
    speeds: list[float] = setting([], "speed perturbation: the factors, as [0.9,1,1.1]")

    def __post_init__(self) -> None:
        self.noise = as_paths(self.noise)
        self.rooms = as_paths(self.rooms)
        for name in ("noise_prob", "room_prob", "speaker_prob"):
            check_range("augment", self, name, at_least=0)
            share = getattr(self, name)
            require(share <= 1, f"augment.{name}={share} is impossible: it must be at most 1.")
        for name in ("noise_snr", "speaker_snr"):
            snr = getattr(self, name)
            require(
                len(snr) == 2 and -100 <= snr[0] <= snr[1] <= 100,
                f"augment.{name}={snr} is impossible: give [lowest,highest], from -100 to 100 dB.",
            )
        require(
            len(self.speeds) <= 32 and all(0.5 <= speed <= 2 for speed in self.speeds),
            f"augment.speeds={self.speeds} is impossible: give up to 32 numbers from 0.5 to 2.",
        )

    @property
    def is_on(self) -> bool:
        clips = (self.noise and self.noise_prob) or (self.rooms and self.room_prob)
        return bool(clips or self.speaker_prob or set(self.speeds) - {1})


class Augmenter:
    def __init__(
        self, config: AugmentConfig, indexes: dict[str, CorpusIndex], speech: Selection
    ) -> None:
        """`indexes` has the noise and the rooms. Other speakers come from `speech`."""
        self.config = config
        self._speech = speech
        self._clips = {key: _Clips(key, indexes[key]) for key in (NOISE, ROOMS) if key in indexes}

    def describe(self) -> Iterator[str]:
        config = self.config
        if config.speeds:
            yield f"augmenting: speeds of {', '.join(f'{speed:g}' for speed in config.speeds)}"
        if rooms := self._clips.get(ROOMS):
            yield f"augmenting: a room in {config.room_prob:.0%} of the examples, from {rooms}"
        if config.speaker_prob:
            levels = "at {:g} to {:g} dB".format(*config.speaker_snr)
            yield f"augmenting: another speaker in {config.speaker_prob:.0%}, {levels}"
        if noise := self._clips.get(NOISE):
            levels = "at {:g} to {:g} dB".format(*config.noise_snr)
            yield f"augmenting: noise in {config.noise_prob:.0%}, {levels}, from {noise}"

    def change_speed(self, piece: Piece, audio: np.ndarray) -> tuple[np.ndarray, float]:
        """Speed perturbation, which moves pitch and formants too. A crop is cut to its length."""
        speed = float(_generator(piece, 1).choice(self.config.speeds or [1.0]))
        # `resample` is exact for a multiple of 16 Hz.
        rate = round(speed * SAMPLE_RATE / 16) * 16
        return resample(audio, rate)[: piece.crop], rate / SAMPLE_RATE

    def corrupt(self, piece: Piece, audio: np.ndarray) -> np.ndarray:
        """Keeps the length and the timing. Returns `audio` itself if nothing was drawn."""
        config = self.config
        rng = _generator(piece, 2)
        wants_room, wants_speaker, wants_noise = rng.random(3) < (
            config.room_prob,
            config.speaker_prob,
            config.noise_prob,
        )
        if wants_room and ROOMS in self._clips:
            audio = reverberate(audio, self._clips[ROOMS].draw(rng, _ROOM_SAMPLES, from_start=True))
        power = _power(audio)
        if wants_speaker and (other := self._other_speaker(piece, len(audio), rng)) is not None:
            start = rng.integers(len(audio) - len(other) + 1)
            other = _below(other, power, _between(rng, config.speaker_snr))
            audio = audio + np.pad(other, (start, len(audio) - start - len(other)))
        if wants_noise and NOISE in self._clips:
            noise = self._clips[NOISE].draw(rng, len(audio))
            noise = np.resize(np.roll(noise, rng.integers(len(noise))), len(audio))  # it loops
            audio = audio + _below(noise, power, _between(rng, config.noise_snr))
        return audio

    def _other_speaker(
        self, piece: Piece, samples: int, rng: np.random.Generator
    ) -> np.ndarray | None:
        """Drawn from the corpus, because a rank's batch depends on the number of ranks."""
        index = self._speech.index
        rows = self._speech.rows
        if piece.lane is not None:  # any other row group would have to be read whole
            place = int(rows.searchsorted(rows.dtype.type(piece.row)))
            rows = rows[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
            rows = rows[index.groups(rows) == index.groups(piece.row)]
        length = int(rng.integers(samples // 2 + 1))
        drawn = [Piece.of(index, row, length, ()) for row in rng.choice(rows, _CLIP_DRAWS)]
        others = [other for other in drawn if other.row != piece.row and other.lane == piece.lane]
        others.sort(key=lambda other: other.utterance.speaker == piece.utterance.speaker)
        for other in others if length else ():
            if not isinstance(audio := read_crop(other, rng)[0], Reject):
                return audio
        return None


class _Clips:
    """A corpus of noise or rooms."""

    def __init__(self, key: str, index: CorpusIndex) -> None:
        self._key = key
        self._index = index
        self._rows = np.flatnonzero(index.samples != UNUSABLE)
        bad = [index[row] for row in np.flatnonzero(index.samples == UNUSABLE)]
        if bad:
            reason = commonest_reason((row.where, str(row.problem)) for row in bad)
            require(len(self._rows), f"Nothing in {key} can be used. {reason} Give other files.")
            logger.warning(f"{key} leaves out {counted(len(bad), 'file')}. {reason}")

    def __str__(self) -> str:
        hours = self._index.hours(self._rows)
        return f"{counted(len(self._rows), 'clip')} ({duration(3600 * hours)})"

    def draw(self, rng: np.random.Generator, samples: int, from_start: bool = False) -> np.ndarray:
        """At most `samples` of one clip. A clip that is silent or damaged gives way to another."""
        failures = []
        for _ in range(_CLIP_DRAWS):
            piece = Piece.of(self._index, rng.choice(self._rows), samples, ())
            audio = read_crop(piece, rng, piece.samples + 1 if from_start else 1)[0]
            if not isinstance(audio, Reject):
                return audio
            failures.append((piece.utterance.where, audio.reason))
        raise W2VError(
            f"{_CLIP_DRAWS} clips in a row from {self._key} could not be used. "
            f"{commonest_reason(failures)} Mend them, and run the same command to resume."
        )


def reverberate(audio: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Keeps the power. The response's peak gets no delay, so that frame labels stay in place."""
    peak = int(np.abs(response).argmax())
    size = 1 << (len(audio) + len(response)).bit_length()
    spectrum = torch.fft.rfft(torch.from_numpy(audio).double(), size)
    room = torch.fft.rfft(torch.from_numpy(response).double(), size)
    heard = torch.fft.irfft(spectrum * room, size)[peak : peak + len(audio)].numpy()
    return _below(heard, _power(audio), 0.0)


def _power(audio: np.ndarray) -> float:
    return float(audio.var(dtype=np.float64))


def _below(audio: np.ndarray, power: float, decibels: float) -> np.ndarray:
    """`audio`, scaled to lie that far below `power`."""
    audio_power = _power(audio)
    gain = np.sqrt(power / audio_power / 10 ** (decibels / 10)) if audio_power else 0.0
    return (audio * np.float64(gain)).astype(np.float32)


def _between(rng: np.random.Generator, limits: list[float]) -> float:
    return rng.uniform(limits[0], limits[1])


def _generator(piece: Piece, stream: int) -> np.random.Generator:
    """Separate from the task's generator, so that augmentation changes no crop or mask."""
    return np.random.default_rng(np.random.SeedSequence(piece.seed, spawn_key=(stream,)))
