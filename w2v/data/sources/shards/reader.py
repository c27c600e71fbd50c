"""All the rows of one shard, whichever kind it is."""

from w2v.data.audio.containers import BadAudio, check_regular, unreadable
from w2v.data.audio.opener import OpenFile
from w2v.data.audio.read import read_header as read_files_header
from w2v.data.measure import Row, measure, unusable
from w2v.data.source import SourceConfig
from w2v.data.sources import json_lines
from w2v.data.sources.formats import roots_of
from w2v.data.sources.shards import NEMO, PARQUET, Shard, nemo, shar, webdataset
from w2v.data.sources.shards.archives import Archive, Entry, ReadHeader
from w2v.data.sources.shards.parquet import read_parquet
from w2v.data.sources.shards.webdataset import DAMAGED, Described
from w2v.data.utterance import DEFLATED, Utterance
from w2v.errors import W2VError
from w2v.utils.lines import Line


def read_shard(
    shard: Shard,
    file: OpenFile,
    config: SourceConfig,
    lines: list[Line] | None,
    read_header: ReadHeader,
) -> tuple[list[Row], list[str]]:
    """With notes for the log. Damage that has no member's name is a row with the shard's."""
    described: list[Described] = []
    notes: list[str] = []
    if shard.kind == PARQUET:
        try:
            described, notes = read_parquet(file, config, read_header)
            damage = []
        except BadAudio as error:
            damage = [str(error)]
    else:
        archive = Archive(file, read_header, webdataset.named_suffixes(config)).read()
        damage = archive.damage
        if shard.manifest:
            described, notes = _with_manifest(shard, archive, config, lines)
        else:
            described, notes = webdataset.read_samples(archive, config)
    if not described and not damage and lines is None:
        damage = ["not audio: it holds no audio files"]
    rows = [_measured(row, entry, shard, config) for row, entry in described]
    if damage:
        rows.append(unusable(Utterance(shard.path.name, file.path), damage[0]))
        notes.append(f"{file.path} cannot be read in full: {damage[0]}. Copy it again.")
    return rows, notes


def _with_manifest(
    shard: Shard, archive: Archive, config: SourceConfig, lines: list[Line] | None
) -> tuple[list[Described], list[str]]:
    assert shard.manifest
    read_rows = nemo.read_rows if shard.kind == NEMO else shar.read_rows
    own = json_lines.plain_file(shard.manifest, config.encoding).content()
    rows: list[Described] = []
    try:
        return rows, read_rows(archive, own if lines is None else lines, config, rows)
    except W2VError as error:
        if isinstance(cause := error.__cause__, OSError) and cause.errno not in (None, 2):
            raise cause from None  # the disk or the store fails, and the manifest may be whole
        problem = f"{DAMAGED}: {error}"
    listed = {entry.member for _, entry in rows if entry}
    for entry in archive.entries:
        if entry.is_audio and entry.member not in listed:
            name = entry.member.name.rpartition(".")[0]
            rows.append(
                (Utterance(name, archive.shard.path, problem=problem, member=entry.member), None)
            )
    return rows, [f"{archive.shard.path} cannot be read in full ({problem})"]


def _measured(row: Utterance, entry: Entry | None, shard: Shard, config: SourceConfig) -> Row:
    if problem := (entry and entry.problem) or row.problem:
        return unusable(row, problem)
    if entry:
        assert entry.header
        seekable = entry.header.seekable and entry.member.packing != DEFLATED
        return measure(row, entry.header._replace(seekable=seekable))
    try:
        path, status = roots_of(shard.path, config).locate(row.path)
        check_regular(status.st_mode)
        return measure(row._replace(path=path), read_files_header(path))
    except OSError as error:
        return unusable(row, unreadable(error))
    except BadAudio as error:
        return unusable(row, error)
