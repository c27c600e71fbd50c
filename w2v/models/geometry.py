"""How samples become frames. Every length limit in w2v is derived from here."""

from dataclasses import dataclass

from w2v.ops.lengths import Lengths


@dataclass(frozen=True)
class Geometry:
    """Frame t needs the samples from t * stride up to t * stride + receptive_field.

    A layer that pads its input sees more than it needs, equally on both sides.
    """

    receptive_field: int = 1
    stride: int = 1

    def then(self, kernel: int, stride: int) -> "Geometry":
        """The geometry after one more convolution without padding."""
        return Geometry(self.receptive_field + (kernel - 1) * self.stride, self.stride * stride)

    def subsampled(self, factor: int) -> "Geometry":
        """The geometry after a padded convolution with this stride."""
        return self.then(1, factor)

    def centre(self, frame: float) -> float:
        """In samples."""
        return frame * self.stride + self.receptive_field / 2

    def frames(self, samples: int) -> int:
        return max(0, (samples - self.receptive_field) // self.stride + 1)

    def lengths(self, samples: Lengths) -> Lengths:
        """`frames` for each row of a batch."""
        return samples.after(self.receptive_field, self.stride)

    def samples(self, frames: int) -> int:
        """The fewest samples that give this many frames."""
        return self.receptive_field + (frames - 1) * self.stride
