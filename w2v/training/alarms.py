"""Alarms, raised from the logged rows alone, so that a resumed run and a report agree on them."""

import math

from w2v.tasks.base import Alarm, Row, Task
from w2v.tasks.downstream import DownstreamTask

ALARMS = {
    "stuck": Alarm(
        "The loss is still at chance, so the model is learning nothing. Listen to the audio, then "
        "try another optim.lr or a larger trainer.batch_seconds.",
        is_fatal=True,
    ),
    "divergence": Alarm(
        "The loss is diverging. Lower optim.lr or set optim.clip_norm, and start a new run with "
        "init_from= the best checkpoint.",
        lasts=50,  # because even a healthy loss is noisy
        is_fatal=True,
    ),
    "loss_scale": Alarm(
        "The fp16 loss scale has shrunk far, so gradients are exploding or losing precision. Lower "
        "optim.lr, or set trainer.precision to bf16 or fp32."
    ),
    "slow_data": Alarm(
        "Over 10% of the time goes on waiting for audio. Raise loader.workers, or convert the "
        "corpus with `w2v prepare`, to a local disk. Augmentation takes the workers' time too.",
        lasts=20,  # the first updates wait for the workers to start
    ),
}
_SMOOTHING_UPDATES = 50  # so that the loss is judged alike at any trainer.log_every
_COLLAPSED_RANK = 1.05  # a good wav2vec run dips to about 1.1 while its loss leaves chance
# Targets that come from the model can be made trivial in a few directions. With no chance level to
# reveal that, the sign is a rank this low together with a loss under this share of the first.
_TRIVIAL_RANK = 3.0
_TRIVIAL_LOSS_SHARE = 0.2


def alarms_of(task: type[Task]) -> dict[str, Alarm]:
    """The task's own, and those of every run."""
    return Task.alarms | task.alarms | ALARMS


class Health:
    def __init__(self, task: type[Task], patience: int) -> None:
        self.task = task
        self.patience = patience
        self.alarms = alarms_of(task)
        self._update = 0
        self._loss: float | None = None  # smoothed
        self._first_loss: float | None = None  # only for a loss without a chance level
        self._lowest_loss = math.inf
        self._low_rank_for = 0  # updates, from the last validation with a good rank to the latest
        self._last_good_rank = 0
        self._last_below_chance = 0
        self._highest_scale = 0.0
        self._task_symptoms: dict[str, bool] = {}
        self._validations: list[Row] = []
        self._healthy_until = dict.fromkeys(self.alarms, 0)

    def observe(self, row: Row) -> list[str]:
        """The alarms that hold at this row."""
        self._task_symptoms |= self.task.symptoms(row, self.patience)
        if row.get("valid_loss") is not None and issubclass(self.task, DownstreamTask):
            self._validations.append(row)
            self._task_symptoms |= self.task.trends(self._validations)
        if not row["update"]:  # nothing has been trained yet
            return []
        symptoms = {
            **self._task_symptoms,
            **self._loss_symptoms(row),
            "collapse": self._is_under_floor(row) or self._task_symptoms.get("collapse", False),
            "loss_scale": self._scale_has_shrunk(row),
            "slow_data": self._task_symptoms.get("slow_data", True)
            and row["data_wait_share"] > 0.1,
        }
        self._update = row["update"]
        for name in self.alarms:
            if not symptoms.get(name):
                self._healthy_until[name] = self._update
        ill_for = {name: self._update - until for name, until in self._healthy_until.items()}
        # Validations are rare, so a low rank counts from the one before, and waits for no other.
        if "effective_rank" in row:
            if not self._is_rank_low(row):
                self._last_good_rank = self._update
            self._low_rank_for = self._update - self._last_good_rank
        ill_for["collapse"] = max(ill_for["collapse"], self._low_rank_for)
        return [name for name, alarm in self.alarms.items() if ill_for[name] > alarm.lasts]

    def shows_collapse(self, validation: Row) -> bool:
        return self._is_rank_low(validation) or self._is_under_floor(validation, "valid_")

    def _is_under_floor(self, row: Row, prefix: str = "") -> bool:
        floors = self.task.collapse_floors
        return any(_is_under(row.get(prefix + name), floor) for name, floor in floors.items())

    def _is_rank_low(self, row: Row) -> bool:
        if self.task.error_rate:  # a recogniser's last layer may rightly hold little but blanks
            return False
        rank = row.get("effective_rank")
        if any(_is_under(x, _COLLAPSED_RANK) for x in (rank, row.get("effective_rank_z"))):
            return True
        if self._first_loss is None or not _is_under(rank, _TRIVIAL_RANK):
            return False
        trivial_loss = _TRIVIAL_LOSS_SHARE * self._first_loss
        return any(_is_under(loss, trivial_loss) for loss in (self._loss, row.get("valid_loss")))

    def _loss_symptoms(self, row: Row) -> dict[str, bool]:
        chance = row.get("chance")
        update = row["update"]
        if row["loss"] is None:  # every update since the last row was skipped
            return {"divergence": True}
        if self._loss is None and chance is None:
            self._first_loss = row["loss"]
        weight = min(1, (update - self._update) / _SMOOTHING_UPDATES)
        before = row["loss"] if self._loss is None else self._loss
        loss = self._loss = before + weight * (row["loss"] - before)
        if chance is None or loss < 0.99 * chance:  # nearer than that is noise
            self._last_below_chance = update
        lowest = self._lowest_loss = min(self._lowest_loss, loss)

        # A loss diverges if it is far above its lowest, or back at chance after leaving it.
        relapsed = chance is not None and lowest < 0.9 * chance < 0.98 * chance < loss
        # A loss without a chance level may come near 0, where its ratios are noise.
        margin = 0.0 if chance else 0.5
        has_risen = loss > lowest + 0.5 * abs(lowest) + margin
        return {
            "stuck": update - self._last_below_chance >= self.patience,
            "divergence": relapsed or (has_risen and not self.task.has_moving_targets),
        }

    def _scale_has_shrunk(self, row: Row) -> bool:
        if "loss_scale" not in row:
            return False
        self._highest_scale = max(self._highest_scale, row["loss_scale"])
        # A healthy scale halves only a few times. At 8, it is three halvings from its floor.
        return row["loss_scale"] <= max(8, self._highest_scale / 1024)


def _is_under(value: float | None, floor: float) -> bool:
    return value is not None and value < floor
