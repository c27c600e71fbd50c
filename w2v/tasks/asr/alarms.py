"""What can go wrong in training a recogniser, and how the logged rows show it."""

from w2v.tasks.base import Alarm, Row

USELESS_WER = 95
USELESS_CER = 80  # letters at random reach about this
FEW_CHARACTERS = 500  # about 100 words, where a WER of 20 is uncertain by 8 either way

ALARMS = {
    "no_words": Alarm(
        "The WER is stuck near 100, with outputs that are blank or unrelated to the audio. "
        "The usual cause is too low an optim.lr: try 0.002 with Adam, or 0.1 with SGD. "
        "Otherwise check that the transcripts belong to the audio."
    ),
    "no_separators": Alarm(
        "The WER is stuck near 100 though many tokens are right. Compare the sample outputs with "
        "their references. If most words have a wrong letter, as long words do after few labels, "
        "go by the CER and add labels. If they are split otherwise, check task.word_separator "
        "and any lexicon."
    ),
    "overfitting": Alarm(
        "The run is overfitting: the validation loss rises while the training loss falls. best.pt "
        "keeps the best weights. For better ones, add labels, mask more, or train for less long."
    ),
    "worse_than_start": Alarm(
        "The WER is worse than before the first update. best.pt is never worse than that start. "
        "If the run ends so, lower optim.lr, or check that data= is the same kind of speech as "
        "the validation set."
    ),
    "small_validation": Alarm(
        f"The validation set has under {FEW_CHARACTERS} characters, so it chooses best.pt largely "
        "by chance. Give valid= with a few minutes of other speakers."
    ),
}


def symptoms(row: Row, patience: int) -> dict[str, bool]:
    if row.get("valid_wer") is None:
        return {}
    stuck = row["valid_wer"] >= USELESS_WER and row["update"] >= patience
    spelt = row.get("valid_ter") is not None and row["valid_ter"] < 40
    return {
        "no_words": stuck and not spelt,
        "no_separators": stuck and spelt,
        "small_validation": row.get("valid_characters", FEW_CHARACTERS) < FEW_CHARACTERS,
    }


def trends(validations: list[Row]) -> dict[str, bool]:
    rows = [row for row in validations if row.get("valid_wer") is not None]
    if not rows:
        return {}
    first, last = rows[0], rows[-1]
    start = first["valid_wer"]
    knew_words = first["update"] == 0 and start < USELESS_WER
    return {
        "worse_than_start": knew_words and last["valid_wer"] > start + max(0.5, 0.05 * start),
        "overfitting": _is_overfitting([row for row in rows if row["loss"] is not None]),
    }


def _is_overfitting(rows: list[Row]) -> bool:
    """CTC's validation loss often rises a little while its words still improve. That passes."""
    if not rows:
        return False
    lowest = min(rows, key=lambda row: row["valid_loss"])
    last = rows[-1]
    has_risen = last["valid_loss"] > 1.1 * lowest["valid_loss"] + 0.02
    is_no_better = last["valid_wer"] >= lowest["valid_wer"]
    knows_by_heart = last["loss"] < 0.05 * last["valid_loss"]
    return has_risen and last["loss"] < lowest["loss"] and (is_no_better or knows_by_heart)
