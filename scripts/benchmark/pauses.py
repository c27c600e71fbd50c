"""A long recording whose words' times are known, to judge `w2v prepare vad=true` by."""

from pathlib import Path

import numpy as np

from w2v.data.audio.read import read_audio
from w2v.data.scan import scan
from w2v.utils.settings import SAMPLE_RATE

Span = tuple[float, float]  # seconds


def joined_recording(
    speech: Path, noise: Path, count: int, background_db: float | None = None
) -> tuple[np.ndarray, list[Span], list[Span]]:
    """The audio, and where its words and its utterances lie.

    After each utterance comes a pause of 0.5 to 3 s and, half the time, a noise clip as loud as
    the speech, and another pause. With `background_db`, noise also runs that far below it all.
    """
    aligned: dict[str, list[Span]] = {}
    for line in (
        (speech.parent / "alignments" / f"{speech.name}.words.ctm").read_text().splitlines()
    ):
        name, _, start, length, *_ = line.split()
        aligned.setdefault(name, []).append((float(start), float(start) + float(length)))
    rng = np.random.default_rng(0)
    rows = [row for row in scan(str(speech)) if Path(row.id).name in aligned]
    noises = [clip / clip.std() for clip in map(read_audio, scan(str(noise)))]

    def pause() -> np.ndarray:
        return rng.normal(0, 3e-4, int(rng.uniform(0.5, 3) * SAMPLE_RATE))

    parts: list[np.ndarray] = []
    words = []
    utterances = []
    for number in rng.permutation(len(rows))[:count]:
        audio = read_audio(rows[number])
        now = sum(map(len, parts)) / SAMPLE_RATE
        words += [(now + a, now + b) for a, b in aligned[Path(rows[number].id).name]]
        utterances.append((now, now + len(audio) / SAMPLE_RATE))
        parts += [audio, pause()]
        if rng.random() < 0.5:
            parts += [audio.std() * noises[rng.integers(len(noises))], pause()]
    joined = np.concatenate(parts)
    if background_db is not None:
        background = np.resize(np.concatenate(noises), len(joined))
        joined += joined.std() * 10 ** (-background_db / 20) * background
    return joined.clip(-1, 1).astype(np.float32), words, utterances


def score_pieces(
    pieces: list[Span], words: list[Span], utterances: list[Span], samples: int
) -> tuple[float, float, float]:
    """The shares of words that lie whole in one piece, and of the time dropped outside words, and
    outside utterances."""

    def covered(spans: list[Span]) -> np.ndarray:
        flags = np.zeros(samples * 1000 // SAMPLE_RATE, bool)
        for start, end in spans:
            flags[round(1000 * start) : round(1000 * end)] = True
        return flags

    whole = np.mean([any(a <= start and end <= b for a, b in pieces) for start, end in words])
    dropped = ~covered(pieces)
    return float(whole), dropped[~covered(words)].mean(), dropped[~covered(utterances)].mean()
