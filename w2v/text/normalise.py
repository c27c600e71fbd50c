"""One spelling for text that only looks or is stored differently."""

import unicodedata

# Typographic apostrophes, and marks that have no sound and no width. The joiners are kept, as
# they are part of Persian and Indic spelling.
_REPLACED = str.maketrans("\u2018\u2019", "''", "\u00ad\u200b\u200e\u200f\u2060\ufeff")


def fold(text: str) -> str:
    """Composed Unicode in lower case, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text.translate(_REPLACED).lower()).split())


def words_of(text: str | None) -> list[str]:
    return fold(text or "").split()
