"""Opening audio files: through soundfile where it can, through ffmpeg where it cannot."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator

import soundfile as sf

AUDIO_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in [
        "aac",
        "aif",
        "aifc",
        "aiff",
        "amr",
        "ape",
        "au",
        "avr",
        "caf",
        "flac",
        "htk",
        "ircam",
        "m4a",
        "m4b",
        "mka",
        "mp2",
        "mp3",
        "mp4",
        "nist",
        "oga",
        "ogg",
        "opus",
        "paf",
        "pvf",
        "rf64",
        "sd2",
        "sds",
        "sf",
        "shn",
        "snd",
        "sph",
        "svx",
        "voc",
        "w64",
        "wav",
        "wave",
        "wavex",
        "webm",
        "wma",
        "wv",
        "wv1",
        "wv2",
        "wve",
    ]
)
# Containers that hold their own audio. Playlists, which could name other files or hosts, are out.
_FFMPEG_FORMATS = "aac,aiff,amr,ape,asf,au,caf,flac,matroska,mov,mp3,nistsphere,ogg,shn,w64,wav,wv"
_FFMPEG_SIGNATURE = re.compile(
    rb"....ftyp|NIST_1A|fLaC|OggS|\x1aE\xdf\xa3|\xff[\xf1\xf9]|#!AMR|0&\xb2u|ajkg|wvpk|MAC ", re.S
)
_UNKNOWN_LENGTH = 2**62
_PLACEHOLDER_SIZE = 0x7F000000  # a program that streams a WAV declares about 2 or 4 GB
_DECLARED_SIZE = re.compile(
    r"^\s*(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)", re.M
)


class BadAudio(Exception):
    """A file cannot be used. The message is the reason, as "kind: details"."""


@contextlib.contextmanager
def open_audio(path: str) -> Iterator[sf.SoundFile]:
    """An open file. One that comes through ffmpeg is not seekable and has no known length."""
    try:
        with open(path, "rb", buffering=0) as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(1024)
        if not start:
            raise BadAudio("empty: the file has no bytes")
        direct = _open_with_soundfile(path, size, start)
        with _open_with_ffmpeg(path, start) if direct is None else direct as sound:
            yield sound
    except OSError as error:
        raise unreadable(error) from error
    except sf.LibsndfileError as error:
        raise BadAudio(f"truncated or corrupt: {error.error_string.strip()}") from error


def unreadable(error: OSError) -> BadAudio:
    missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    return BadAudio("missing: no such file" if missing else f"unreadable: {error.strerror}")


def seeks_exactly(sound: sf.SoundFile) -> bool:
    lossless = sound.subtype.startswith(("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW"))
    return lossless and sound.seekable()


def _open_with_soundfile(path: str, size: int, start: bytes) -> sf.SoundFile | None:
    # mpg123 prints a warning of its own on opening a cut MP3, so look first.
    _check_mp3_is_whole(path, size, start)
    try:
        sound = sf.SoundFile(os.fsencode(path))
    except (sf.LibsndfileError, TypeError):  # TypeError: named .raw, which has no header
        return None
    shortfall = _shortfall(sound, start)
    if not shortfall and sound.frames < _UNKNOWN_LENGTH and (sound.frames or size <= len(start)):
        return sound
    sound.close()
    if shortfall:
        raise BadAudio(f"truncated or corrupt: {shortfall}")
    return None


def _shortfall(sound: sf.SoundFile, start: bytes) -> str | None:
    """libsndfile reads a cut file as a shorter one, and says so only in its log."""
    log = sound.extra_info
    for declared, present in _DECLARED_SIZE.findall(log):
        if int(present) + 1 < int(declared) < _PLACEHOLDER_SIZE:
            return f"the header promises {declared} bytes, and {present} are there"
    if "lacks an end-of-stream bit" in log and "Junk after the last page" in log:
        return "the last Ogg page is incomplete"
    count = re.search(rb"sample_count -i (\d+)", start) if sound.format == "NIST" else None
    # Some SPHERE writers count the samples of all channels.
    if count and sound.frames < int(count[1]) != sound.frames * sound.channels:
        return f"the header promises {int(count[1])} samples, and {sound.frames} are there"
    return None


def _check_mp3_is_whole(path: str, size: int, start: bytes) -> None:
    """Only a Xing header states an MP3's size. Without one, the decoded length is the truth."""
    if start.startswith(b"ID3"):
        tag_size = 10 + sum(byte << (21 - 7 * i) for i, byte in enumerate(start[6:10]))
        with open(path, "rb") as file:
            file.seek(tag_size)
            start = file.read(64)
    xing = re.match(rb"\xff.{12,37}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", start, re.S)
    if xing and size < 0.98 * (declared := int.from_bytes(xing[1], "big")):
        raise BadAudio(
            f"truncated or corrupt: the header promises {declared} bytes, and {size} are there"
        )


@contextlib.contextmanager
def _open_with_ffmpeg(path: str, start: bytes) -> Iterator[sf.SoundFile]:
    known = _FFMPEG_SIGNATURE.match(start)
    kind = "truncated or corrupt" if known or start[:4] in (b"RIFF", b"RIFX") else "not audio"
    if not shutil.which("ffmpeg"):
        raise BadAudio(
            "needs ffmpeg: soundfile cannot read this encoding; install ffmpeg and put it on PATH"
            if known
            else f"{kind}: soundfile cannot read it (for a rare encoding, install ffmpeg)"
        )
    command = ["ffmpeg", "-nostdin", "-v", "error", "-threads", "1"]
    command += ["-protocol_whitelist", "file", "-format_whitelist", _FFMPEG_FORMATS]
    command += ["-i", f"file:{os.path.abspath(path)}", "-map", "0:a:0", "-map_metadata", "-1"]
    command += ["-c:a", "pcm_f32be", "-f", "au", "pipe:1"]
    with (
        tempfile.TemporaryFile() as messages,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages) as ffmpeg,
    ):
        assert ffmpeg.stdout
        pipe = ffmpeg.stdout.fileno()
        try:
            sound = sf.SoundFile(os.dup(pipe))  # libsndfile closes its descriptor, even on failure
        except sf.LibsndfileError:
            sound = None
        try:
            if sound is not None:
                with sound:
                    yield sound
                if os.read(pipe, 1):  # the caller had enough before the end
                    return
            status = ffmpeg.wait()
            messages.seek(0)
            complaint = messages.readline(200).decode(errors="replace").strip()
            if sound is None or status or complaint:
                complaint = re.sub(r"^\[.*?\] |^file:.*: ", "", complaint)
                raise BadAudio(f"{kind}: ffmpeg says: {complaint or 'no audio'}")
        finally:
            ffmpeg.kill()
