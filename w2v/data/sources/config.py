"""The settings that say how to read a corpus, which every command that takes one shares."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from w2v.data.sources.splits import SPLITS
from w2v.errors import require
from w2v.utils.lines import check_encoding
from w2v.utils.places import Place, absolute, as_place, exists, is_url, require_fetchable
from w2v.utils.settings import (
    Settings,
    as_paths,
    check_choice,
    check_range,
    flatten,
    free_setting,
    from_dict,
    setting,
)

_LISTS = ("table", "json", "kaldi", "fairseq", "wav2letter", "paths")
LIST_FORMATS = ("auto", "folder", "shards", *_LISTS)
TIME_UNITS = ("auto", "s", "ms", "samples", "none")


@dataclass
class ColumnsConfig(Settings):
    """A table's columns or a JSON manifest's keys, where they lack the usual names."""

    path: str | None = free_setting(
        None, "the audio's column; a number from 1 if there is no header"
    )
    id: str | None = free_setting(None, "the column of utterance ids")
    text: str | None = free_setting(None, "the column of transcripts")
    label: str | None = free_setting(None, "the column of labels")
    speaker: str | None = free_setting(None, "the column of speakers")
    start: str | None = free_setting(None, "the column that says where a segment starts")
    end: str | None = free_setting(None, "the column that says where a segment ends")
    duration: str | None = free_setting(None, "the column that says how long a segment is")
    channel: str | None = free_setting(None, "the column that picks a channel of the recording")
    ignore: Any = free_setting(None, "columns to leave unread, as [a,b]")


@dataclass
class SourceConfig(Settings):
    audio_root: str | None = setting(
        None, "where a list's audio is now, if the corpus has moved", role="input"
    )
    encoding: str | None = free_setting(
        None, "the encoding of text that is not Unicode, such as cp1252"
    )
    list_format: str = free_setting("auto", ", ".join(LIST_FORMATS))
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    tier: Any = free_setting(
        None, "of ELAN or Praat files: a name, a pattern like tx@*, [several] or none", role="token"
    )
    time_unit: str = free_setting(
        "auto", "unit of a table's times: s, ms, samples; none: whole files"
    )
    first_channel: int | None = free_setting(
        None, "whether a table numbers channels from 0 or from 1"
    )
    list_settings_for: Any = setting(
        None,
        "the lists that list_format, columns, time_unit and first_channel describe; null: all",
        role="input",
    )
    allow_urls: bool = free_setting(False, "fetch the URLs that a list on this machine names")
    split: str = free_setting(
        "auto", "the split to read: train, valid, test or all; auto: training keeps them apart"
    )

    def __post_init__(self) -> None:
        """Subclasses call this, so that a check added here reaches every command."""
        if isinstance(self.columns, Mapping):
            self.columns = from_dict(ColumnsConfig, self.columns, "columns")
        if self.audio_root and is_url(self.audio_root):
            require_fetchable(self.audio_root)
        check_encoding(self.encoding)
        check_choice("", self, "list_format", LIST_FORMATS)
        check_choice("", self, "split", ("auto", "all", *SPLITS))
        check_choice("", self, "time_unit", TIME_UNITS)
        check_range("", self, "first_channel", at_least=0, below=2)

    def as_overrides(self) -> list[str]:
        """The words that tell another command to read a corpus as this one does."""
        given = flatten(asdict(self))
        words = []
        for key, default in flatten(asdict(SourceConfig())).items():
            if (value := given[key]) != default:
                text = f"[{','.join(map(str, value))}]" if isinstance(value, list) else value
                words.append(f"{key}={text}")
        return words

    def for_other_corpus(self) -> "SourceConfig":
        """The settings for noise or rooms, whose lists need not be like those of the speech."""
        return SourceConfig(encoding=self.encoding, allow_urls=self.allow_urls)

    def for_source(self, source: Place) -> "SourceConfig":
        """The settings for one source, which `list_settings_for` may leave out.

        A folder in `list_settings_for` stands for the lists in it.
        """
        described = as_paths(self.list_settings_for) or []
        for name in described:
            require(
                exists(absolute(name)),
                f"list_settings_for={name} does not exist. Name a list or folder that you gave.",
            )
        places = {as_place(name).resolve() for name in described}
        if not places or source.resolve() in places:
            return self
        if source.is_file() and source.parent.resolve() in places:
            return self
        return SourceConfig(
            self.audio_root, self.encoding, tier=self.tier, allow_urls=self.allow_urls
        )
