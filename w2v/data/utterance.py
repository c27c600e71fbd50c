"""One row of a corpus, and the two answers to whether it can be used."""

from dataclasses import dataclass
from typing import NamedTuple

OUT_OF_MEMORY = "out of memory: it is too long to hold at once"  # a reason for rejecting

# How a member is packed, unless it is a plain run of bytes.
DEFLATED = "deflated"  # in a zip
IN_STREAM = "stream"  # of a compressed tar; `start` counts decompressed bytes
IN_ROW_GROUP = "row group"  # of a Parquet file; `start` is the row in that group


class Member(NamedTuple):
    """Where a recording lies in a shard."""

    name: str
    start: int
    size: int
    packing: str = ""
    group: int = 0
    column: str = ""
    lane: int = 0  # not stored: which of the row groups in memory this one replaces


class Gap(NamedTuple):
    """Time that passes on a recording's clock without samples, as before a late sound track."""

    after: float  # the seconds of sound that come before it
    seconds: float


class Utterance(NamedTuple):
    id: str
    path: str  # a file or a URL: the recording, or the shard that holds it
    text: str | None = None
    offset: float = 0.0  # seconds on the recording's clock, which for a video is its picture's
    duration: float | None = None  # seconds; None reads to the end
    channel: int | None = None  # from 0; None mixes all down
    via_rate: int | None = None  # a rate that the list says to resample through
    label: str | None = None
    speaker: str | None = None
    problem: str | None = None  # a rejection's reason, when the list or the header gave one
    crop_start: int = 0  # in `Task.prepare`: the 16 kHz samples of it that the crop skips
    member: Member | None = None
    whole_samples: int = 0  # in `Task.prepare`: its length, if `audio` may have another
    speed: float = 1.0  # in `Task.prepare`: how much faster the crop is played
    gaps: tuple[Gap, ...] = ()  # of its whole recording, in order; the scan sets them

    @property
    def is_segment(self) -> bool:
        return bool(self.offset) or self.duration is not None

    @property
    def has_text(self) -> bool:
        return bool(self.text and not self.text.isspace())

    def in_sound(self, time: float) -> float:
        """The seconds of the recording's sound that come before a time on its clock."""
        for gap in self.gaps:
            if time > gap.after:
                time = max(gap.after, time - gap.seconds)
        return time

    def on_clock(self, sound: float) -> float:
        """The time on the recording's clock after that many seconds of its sound."""
        return sound + sum(gap.seconds for gap in self.gaps if gap.after <= sound)

    def elapsed(self, sound: float) -> float:
        """The seconds on the clock from the utterance's start, after that many of its own sound."""
        return self.on_clock(self.sound_offset + sound) - self.offset if self.gaps else sound

    def gap_times(self) -> list[tuple[float, float]]:
        """Where each gap starts and ends, in seconds on the clock from the utterance's start."""
        ends = [(self.on_clock(gap.after) - self.offset, gap.seconds) for gap in self.gaps]
        return [(end - seconds, end) for end, seconds in ends]

    @property
    def sound_offset(self) -> float:
        return self.in_sound(self.offset)

    @property
    def sound_duration(self) -> float | None:
        if self.duration is None or not self.gaps:
            return self.duration
        return self.in_sound(self.offset + self.duration) - self.sound_offset

    @property
    def source(self) -> str:
        """A key that differs between any two utterances whose audio differs."""
        cut = (self.sound_offset or None, self.sound_duration, self.channel, self.via_rate)
        inside = f" [{self.member.name} at {self.member.start}]" if self.member else ""
        return self.path + inside + ("" if cut == (None,) * 4 else f" {list(cut)}")

    @property
    def where(self) -> str:
        """The path, with what tells this utterance from others in the same file."""
        where = f"{self.path} [{self.member.name}]" if self.member else self.path
        if self.channel is not None:
            where += f" [channel {self.channel}]"
        if not self.is_segment:
            return where
        end = "the end" if self.duration is None else f"{self.offset + self.duration:.2f} s"
        return f"{where} [{self.offset:.2f} s to {end}]"


@dataclass(frozen=True)
class Accept:
    terms: int  # how many loss terms the utterance gives
    croppable: bool = True


@dataclass(frozen=True)
class Reject:
    reason: str  # "kind: details". Counters group by the kind.


def kind_of(reason: str) -> str:
    return reason.partition(":")[0]
