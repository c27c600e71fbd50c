"""`w2v prepare`: convert a corpus to FLAC shards, and cut long recordings at pauses."""

import logging
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from w2v.data.rejects import FILE_NAME as REJECTS
from w2v.data.sources import open_source
from w2v.data.stores.shards import DESCRIPTION, ShardStore
from w2v.data.utterance import kind_of
from w2v.errors import require, require_extra
from w2v.inference.passes import Work, check_before_work, run_pass, scan_corpus
from w2v.inference.prepare import ConversionConfig, Converter
from w2v.utils.log import counted, duration
from w2v.utils.outputs import Output
from w2v.utils.places import as_place
from w2v.utils.settings import SAMPLE_RATE, check_range, deciding_values, require_given, setting

logger = logging.getLogger(__name__)


@dataclass
class Config(ConversionConfig):
    out: str | None = setting(None, "the folder for the shards", common=True, role="output")
    shard_hours: float = setting(5.0, "hours of input in each shard; an hour is about 60 MB")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_given(self, "w2v prepare data=AUDIO out=FOLDER")
        check_range("", self, "shard_hours", above=0, below=1e6)


def run(config: Config) -> Path:
    if config.vad:
        require_extra("silero_vad", "vad")
    out = Path(str(config.out)).expanduser()
    files = [out / DESCRIPTION, out / REJECTS, *out.glob("shard-*.tar*")]
    output = Output(out, "a folder of shards", files=files)
    check_before_work(output, config)
    for source in config.sources():
        require(
            not out.resolve().is_relative_to(str(as_place(source).resolve())),
            f"out={out} lies in {source}, which it would become part of. Choose another out=.",
        )
        splits = sorted(set(open_source(source, config).splits.values()))
        require(
            config.split == "all" or not splits,
            f"{source} holds several splits, which the shards would mix. Prepare each into an out= "
            f"of its own, with split={' and split='.join(splits)}. To mix them, give split=all.",
        )
    rows = scan_corpus(config, output, timeout=config.timeout_seconds, in_order=True)

    converter = Converter(config, rows)
    settings = deciding_values(config)
    store = ShardStore(
        rows, out, settings, config.shard_hours, converter.origin_of, config.overwrite
    )
    work = Work(
        converter.corpus,
        doing="converting",
        summary=lambda count: f"Converted {count}",
        report=lambda: _report(store),
    )
    run_pass(work, store, config.share(), config.max_rejected_share)
    if len(store.tallies) >= store.shards:
        logger.info(f"Next:\n  w2v train data={shlex.quote(str(out))}")
    return out


def _report(store: ShardStore) -> None:
    """Log how much audio the shards of all jobs so far have kept, and why the rest is dropped."""
    tallies = store.tallies
    dropped = sum((Counter(tally.dropped) for tally in tallies), Counter[str]())
    kinds = Counter(kind_of(reason) for tally in tallies for _, reason in tally.rejects)
    written = sum(tally.written for tally in tallies)
    clips = sum(tally.clips for tally in tallies)
    utterances = counted(sum(tally.rows for tally in tallies), "utterance")
    shards = counted(sum(tally.clips > 0 for tally in tallies), "shard")
    unknown = ", and more of unknown length" if set(kinds) - set(dropped) else ""
    logger.info(f"in:      {_length(written + dropped.total())}, {utterances}")
    logger.info(f"out:     {_length(written)}, {counted(clips, 'clip')}, {shards}")
    logger.info(f"dropped: {_length(dropped.total())}{unknown}")
    for kind in dict.fromkeys([*dict(dropped.most_common()), *kinds]):
        amount = _length(dropped[kind]) if kind in dropped else "of unknown length"
        count = f"{counted(kinds[kind], 'utterance')}, " if kind in kinds else ""
        logger.info(f"  {kind}: {count}{amount}")
    if len(tallies) < store.shards:
        logger.info(f"That is {len(tallies)} of {store.shards} parts. Other jobs have the rest.")
        return
    require(clips, "No speech was found. Lower vad_threshold, or leave vad= out.")


def _length(samples: int) -> str:
    return duration(samples / SAMPLE_RATE)
