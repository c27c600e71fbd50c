"""Alarms, raised from the logged rows alone, so that a resumed run and a report agree on them."""

from collections.abc import Mapping
from typing import Any

Row = Mapping[str, Any]

ALARMS = {
    "collapse": "The features have collapsed: they hardly differ from frame to frame, or use one "
    "code. Lower optim.lr or lengthen optim.warmup_updates, and start from an earlier checkpoint.",
    "stuck": "The loss is still at chance, so the model is learning nothing. Listen to the audio, "
    "then try another optim.lr or a larger trainer.batch_seconds.",
    "divergence": "The loss is diverging. Lower optim.lr or set optim.clip_norm, and start a new "
    "run with init_from= the best checkpoint.",
    "no_words": "The WER is stuck near 100, with outputs that are blank or unrelated to the audio. "
    "The usual cause is too low an optim.lr: try 0.002 with Adam, or 0.1 with SGD. Otherwise "
    "check that the transcripts belong to the audio.",
    "no_separators": "The WER is stuck near 100 though many tokens are right, so the words are "
    "split or spelt otherwise than in the transcripts. Compare the sample outputs with their "
    "references, and check task.word_separator and the lexicon.",
    "loss_scale": "The fp16 loss scale has shrunk far, so gradients are exploding or losing "
    "precision. Lower optim.lr, or set trainer.precision to bf16 or fp32.",
    "slow_data": "Over 10% of the time goes on waiting for audio. Raise loader.workers, or copy "
    "the corpus to a local disk as 16 kHz FLAC or WAV.",
}
# A healthy run dips to a rank near 1.3 while it leaves chance, and its loss is noisy. So a symptom
# must last this many updates to be an alarm.
_LASTS = {"collapse": 100, "divergence": 50, "slow_data": 20}
_COLLAPSED_RANK, _COLLAPSED_PERPLEXITY = 1.05, 1.5
_SMOOTHING_UPDATES = 50


def is_collapsed(values: Row) -> bool:
    ranks = [v for name, v in values.items() if name.startswith("effective_rank") and v is not None]
    perplexity = values.get("code_perplexity")
    return min(ranks, default=_COLLAPSED_RANK) < _COLLAPSED_RANK or (
        perplexity is not None and perplexity < _COLLAPSED_PERPLEXITY
    )


class Health:
    def __init__(self, patience: int) -> None:
        self.patience, self.update = patience, 0
        self.loss: float | None = None  # smoothed
        self.lowest_loss, self.highest_scale, self.last_below_chance = float("inf"), 0.0, 0
        self.healthy_until = dict.fromkeys(ALARMS, 0)
        self.word_symptoms: dict[str, bool] = {}  # of the latest validation

    def observe(self, row: Row) -> list[str]:
        """The alarms that hold at this row."""
        symptoms = {
            "collapse": is_collapsed(row),
            "loss_scale": self._scale_has_shrunk(row),
            "slow_data": row["data_wait_share"] > 0.1,
            **self._judge_loss(row),
            **self._judge_words(row),
        }
        self.update = row["update"]
        for name in ALARMS:
            if not symptoms.get(name):
                self.healthy_until[name] = self.update
        return [
            name for name in ALARMS if self.update - self.healthy_until[name] > _LASTS.get(name, 0)
        ]

    def _judge_loss(self, row: Row) -> dict[str, bool]:
        loss, chance, update = row["loss"], row.get("chance"), row["update"]
        if loss is None:  # every update since the last row was skipped
            return {"divergence": True}
        weight = min(1, (update - self.update) / _SMOOTHING_UPDATES)
        self.loss = loss if self.loss is None else self.loss + weight * (loss - self.loss)
        if chance is None or self.loss < 0.99 * chance:
            self.last_below_chance = update
        self.lowest_loss = min(self.lowest_loss, self.loss)
        # Either far above its best, or back at chance after clearly leaving it.
        relapsed = (
            chance is not None and self.lowest_loss < 0.9 * chance < 0.98 * chance < self.loss
        )
        margin = 0.0 if chance else 0.5  # a recogniser's loss nears 0, where ratios are noise
        return {
            "stuck": update - self.last_below_chance >= self.patience,
            "divergence": relapsed or self.loss > 1.5 * self.lowest_loss + margin,
        }

    def _judge_words(self, row: Row) -> dict[str, bool]:
        if row.get("valid_wer") is not None:
            stuck = row["valid_wer"] >= 95 and row["update"] >= self.patience
            spelt = row.get("valid_ter", 100) < 40
            self.word_symptoms = {"no_words": stuck and not spelt, "no_separators": stuck and spelt}
        return self.word_symptoms

    def _scale_has_shrunk(self, row: Row) -> bool:
        if "loss_scale" not in row:
            return False
        self.highest_scale = max(self.highest_scale, row["loss_scale"])
        return row["loss_scale"] <= max(8, self.highest_scale / 1024)
