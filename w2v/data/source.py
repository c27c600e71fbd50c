"""The settings that say how to read a corpus, which every command that takes one shares."""

from dataclasses import dataclass

from w2v.utils.lines import check_encoding
from w2v.utils.settings import setting


@dataclass
class SourceConfig:
    audio_root: str | None = setting(None, "where a list's audio is now, if the corpus has moved")
    encoding: str | None = setting(None, "of text files that are not in Unicode, such as cp1252")

    def __post_init__(self) -> None:
        """Subclasses call this, so that a check added here reaches every command."""
        check_encoding(self.encoding)
