"""WAV, FLAC and the other plain formats, through libsndfile."""

import os
import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import soundfile as sf

from w2v.data.audio.opener import AudioFile
from w2v.data.audio.recording import Container, Header, Understated, bytes_at, check_rate, corrupt
from w2v.utils.process import heartbeat

_BLOCK = 1 << 18  # frames per read, so that a false length cannot exhaust memory
_UNKNOWN_LENGTH = 2**62  # libsndfile gives its largest count for a stream that states none
_TAG_BYTES = 4096  # allowed after a FLAC's last frame
_READ_AHEAD = 1 << 14  # bytes that the FLAC decoder may have read past its last frame
# Ogg, and MPEG audio bare or in a WAV. libsndfile guesses their length, seeks in them inexactly,
# and prints warnings on merely opening some.
_LOSSY = re.compile(rb"OggS|\xff[\xe0-\xff]|RIFF.*?fmt .\0\0\0[\x50\x55]\0", re.S)
# Formats with no header, which libsndfile knows by the file's name.
_KNOWN_BY_NAME = (".au", ".snd", ".gsm", ".sd2", ".vox", ".vox6", ".vox8")


def open_sound(audio: AudioFile, container: Container) -> sf.SoundFile | None:
    """None for a file that is better left to FFmpeg."""
    file = audio.file
    by_name = audio.is_on_disk and audio.name.lower().endswith(_KNOWN_BY_NAME)
    by_name = by_name and not container.is_audio
    if container.overruns or (_LOSSY.match(container.start) and not by_name):
        return None
    file.seek(0)
    try:
        if by_name:
            sound = sf.SoundFile(os.fsencode(audio.name))
        elif not audio.is_on_disk:
            sound = sf.SoundFile(file)
        elif container.tag_size:  # given a descriptor, libsndfile cannot seek after an ID3 tag
            sound = sf.SoundFile(open(file.fileno(), "rb", 0, closefd=False))  # noqa: SIM115
        else:  # libsndfile closes its descriptor, even on failure; the copy shares the position
            sound = sf.SoundFile(os.dup(file.fileno()))
    except sf.LibsndfileError:
        return None
    # A file that states no frames, and is larger than any header, was written to a pipe.
    has_length = sound.frames < _UNKNOWN_LENGTH and (sound.frames or container.size <= 1024)
    if has_length and not sound.subtype.startswith("MPEG"):
        return sound
    sound.close()
    return None


class SoundRecording:
    def __init__(self, sound: sf.SoundFile, file: BinaryIO, container: Container) -> None:
        self._sound = sound
        self._file = file
        self._container = container
        check_rate(sound.samplerate)
        if container.start.startswith(b"NIST_1A"):
            self._check_sphere_count()
        is_plain = sound.subtype.startswith(("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW"))
        seekable = is_plain and sound.seekable()
        self.header = Header(sound.frames, sound.samplerate, sound.channels, seekable)

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        if not self.header.seekable:
            for _ in self._read(start):
                pass
        elif start or self._sound.format != "FLAC" or self._sound.tell():
            # A file with no header opens a few bytes in, so it needs a seek even to frame 0.
            # A FLAC is spared that seek, which would cost a search.
            self._sound.seek(start)
        yield from self._read(stop - start)
        if stop == self.header.frames:
            self._check_nothing_follows()

    def check_end(self) -> None:
        if self.header.seekable and self.header.frames:
            try:
                self._sound.seek(self.header.frames - 1)
            except sf.LibsndfileError as error:  # a cut FLAC, whose header looks whole
                promised = f"the header promises {self.header.seconds:.2f} s"
                raise corrupt(f"{promised}, and the end cannot be read") from error
            self._check_nothing_follows()

    def _read(self, frames: int) -> Iterator[np.ndarray]:
        while frames > 0:
            block = self._sound.read(min(frames, _BLOCK), dtype="float32", always_2d=True)
            if not len(block):
                return
            frames -= len(block)
            heartbeat()
            yield block

    def _check_nothing_follows(self) -> None:
        """A FLAC's header states no size in bytes, but its last frame must end the file."""
        if not self._container.start.startswith(b"fLaC"):
            return
        position = self._file.tell()
        if self._container.size - position <= _TAG_BYTES:
            return
        nearby = bytes_at(self._file, max(0, position - _READ_AHEAD), 2 * _READ_AHEAD)
        self._file.seek(position)  # the decoder shares it
        if b"APETAGEX" not in nearby and any(nearby[-_TAG_BYTES:]):  # not a large tag, or padding
            raise Understated

    def _check_sphere_count(self) -> None:
        frames = self._sound.frames
        count = re.search(rb"sample_count -i (\d+)", self._container.start)
        # Some SPHERE writers count the samples of all channels.
        if count and frames < int(count[1]) != frames * self._sound.channels:
            raise corrupt(f"the header promises {int(count[1])} samples, and {frames} are there")
