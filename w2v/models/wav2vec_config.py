"""The wav2vec architecture's settings, under fairseq's names. The defaults are the large model."""

from dataclasses import dataclass, field

from w2v.errors import require
from w2v.ops.norm import ACTIVATIONS
from w2v.settings import check_choice, check_range


def _large_encoder() -> list[list[int]]:
    shapes = [(10, 5), (8, 4), (4, 2), (4, 2), (4, 2), (1, 1), (1, 1)]
    return [[512, kernel, stride] for kernel, stride in shapes]


@dataclass
class Wav2VecConfig:
    name: str = "wav2vec"
    # Layers are [channels, kernel, stride].
    conv_feature_layers: list[list[int]] = field(default_factory=_large_encoder)
    conv_aggregator_layers: list[list[int]] = field(
        default_factory=lambda: [[512, kernel, 1] for kernel in range(2, 14)]
    )
    aggregator: str = "cnn"
    gru_dim: int = 512
    activation: str = "relu"
    log_compression: bool = True
    skip_connections_feat: bool = False
    skip_connections_agg: bool = True
    residual_scale: float = 0.5
    no_conv_bias: bool = False
    agg_zero_pad: bool = False
    non_affine_group_norm: bool = False
    dropout: float = 0.0
    dropout_features: float = 0.0
    dropout_agg: float = 0.0
    prediction_steps: int = 12
    project_features: str = "none"
    vq_type: str = "none"
    vq_vars: int = 320
    vq_groups: int = 2
    vq_dim: int = 0  # 0: the encoder's width
    vq_depth: int = 1
    combine_groups: bool = False
    vq_temp: list[float] = field(default_factory=lambda: [2.0, 0.5, 0.999995])  # start, end, decay
    vq_gamma: float = 0.25

    def __post_init__(self) -> None:
        check_choice("model", self, "aggregator", ("cnn", "gru"))
        check_choice("model", self, "activation", ACTIVATIONS)
        check_choice("model", self, "project_features", ("none", "same", "new"))
        check_choice("model", self, "vq_type", ("none", "gumbel", "kmeans"))
        check_range("model", self, "dropout dropout_features dropout_agg", at_least=0, below=1)
        check_range("model", self, "gru_dim prediction_steps vq_vars vq_groups vq_depth", above=0)
        check_range("model", self, "residual_scale", above=0)
        check_range("model", self, "vq_dim vq_gamma", at_least=0)
        for name in ("conv_feature_layers", "conv_aggregator_layers"):
            layers = getattr(self, name)
            require(
                layers and all(len(layer) == 3 and min(layer) > 0 for layer in layers),
                f"model.{name}={layers} is impossible: give one or more layers as "
                "[channels, kernel, stride], all positive.",
            )
        require(
            all(stride == 1 for _, _, stride in self.conv_aggregator_layers),
            "model.conv_aggregator_layers must have stride 1, so that c has a frame for each of z.",
        )
        if self.vq_type != "none":
            self._check_quantizer()

    def _check_quantizer(self) -> None:
        width = self.conv_feature_layers[-1][0]
        require(
            (self.vq_dim or width) % self.vq_groups == 0,
            f"model.vq_groups={self.vq_groups} must divide the code width, {self.vq_dim or width}.",
        )
        require(
            self.vq_type != "kmeans" or self.vq_dim in (0, width),
            f"model.vq_dim={self.vq_dim} is impossible for k-means: use 0 or {width}.",
        )
        require(
            len(self.vq_temp) == 3 and min(self.vq_temp) > 0 and self.vq_temp[2] <= 1,
            f"model.vq_temp={self.vq_temp} must be [start, end, decay]: positive, decay at most 1.",
        )
