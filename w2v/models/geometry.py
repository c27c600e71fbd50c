"""How samples become frames. Every length limit in w2v is derived from here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    """Frame t sees the samples from t * stride up to t * stride + receptive_field."""

    receptive_field: int = 1
    stride: int = 1

    def then(self, kernel: int, stride: int) -> "Geometry":
        """The geometry after one more convolution without padding."""
        return Geometry(self.receptive_field + (kernel - 1) * self.stride, self.stride * stride)

    def frames(self, samples: int) -> int:
        return max(0, (samples - self.receptive_field) // self.stride + 1)

    def samples(self, frames: int) -> int:
        """The fewest samples that give this many frames."""
        return self.receptive_field + (frames - 1) * self.stride
