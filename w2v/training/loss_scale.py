"""Dynamic loss scaling for fp16.

torch's GradScaler has no floor, and waits for the device to learn of an overflow. Here the ranks
already share that answer, so the scale is a plain number.
"""

from dataclasses import dataclass

FLOOR, CEILING = 1.0, 2.0**24
GROWTH_INTERVAL = 2000  # clean updates before the scale doubles


@dataclass
class LossScale:
    value: float
    clean_updates: int = 0

    @property
    def at_floor(self) -> bool:
        return self.value <= FLOOR

    def update(self, overflowed: bool) -> None:
        self.clean_updates = 0 if overflowed else self.clean_updates + 1
        if overflowed:
            self.value = max(FLOOR, self.value / 2)
        elif self.clean_updates == GROWTH_INTERVAL:
            self.value, self.clean_updates = min(CEILING, self.value * 2), 0
