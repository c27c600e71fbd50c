"""What a user should know about a recogniser's tokens before training it."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

from w2v.text.normalise import TAG, Normaliser, is_removable
from w2v.text.transcripts import commonest
from w2v.utils.log import counted

_MOST_SHOWN = 500


def listing(tokens: Iterable[str]) -> str:
    """An invisible token is shown by its code."""
    tokens = list(tokens)
    shown = [t if _is_visible(t) else f"U+{ord(t):04X}" for t in tokens[:_MOST_SHOWN]]
    hidden = len(tokens) - len(shown)
    return " ".join(shown) + (f" and {hidden} more" if hidden else "")


def unspoken(uses: Counter[str], normalise: Normaliser) -> list[str]:
    """Warnings of punctuation and digits, from how often the transcripts use each letter."""
    found = []
    marks = Counter({token: n for token, n in uses.items() if is_removable(token)})
    if marks:
        advice = "They come from tags such as [noise], or from tokens= or lexicon="
        if "punctuation" not in normalise.steps:
            advice = f"normalise={'all' if 'case' in normalise.steps else 'punctuation'} drops them"
        found.append(
            f"The tokens include {counted(len(marks), 'punctuation mark')}, learnt and scored as "
            f"letters are: {commonest(marks, 20)}. {advice}."
        )
    if digits := Counter({token: n for token, n in uses.items() if token.isdecimal()}):
        found.append(
            f"The tokens include {counted(len(digits), 'digit')}: {commonest(digits, 20)}. Digits "
            "are hard to learn from sound. Write numbers in the transcripts as they are spoken."
        )
    return found


def difference(theirs: Iterable[str], ours: Iterable[str], normalise: Normaliser) -> str:
    """How a checkpoint's tokens differ from those of the transcripts."""

    def by_form(tokens: Iterable[str]) -> dict[str, str]:
        form = normalise.with_punctuation()
        return {form(token) or token: token for token in tokens if not TAG.fullmatch(token)}

    old = by_form(theirs)
    new = by_form(ours)
    lacking = [token for form, token in new.items() if form not in old]
    unused = [token for form, token in old.items() if form not in new]
    if not lacking and not unused:
        return "The checkpoint has the same tokens as these transcripts."
    lines = ["The checkpoint's vocabulary differs from the transcripts'."]
    if lacking:
        lines.append(f"  It lacks {counted(len(lacking), 'token')}: {listing(lacking)}")
    if unused:
        lines.append(f"  It has {counted(len(unused), 'token')} that they lack: {listing(unused)}")
    return "\n".join(lines)


def _is_visible(token: str) -> bool:
    return len(token) != 1 or unicodedata.category(token)[0] not in "CZ"
