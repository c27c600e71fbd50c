"""What the shard writer used before `sources.prepared.write_index`."""

from w2v.data.audio.recording import Header
from w2v.data.utterance import Utterance

Row = tuple[Utterance, int]


def measure(utterance: Utterance, header: Header) -> Row:
    return utterance, header.frames
