"""The wav2vec architecture's settings, under fairseq's names. The defaults are the large model."""

from dataclasses import dataclass, field

from w2v.errors import require
from w2v.models.quantizers import CodebookConfig
from w2v.ops.norm import ACTIVATIONS
from w2v.utils.settings import check_choice, check_layers, check_range


def _large_encoder() -> list[list[int]]:
    shapes = [(10, 5), (8, 4), (4, 2), (4, 2), (4, 2), (1, 1), (1, 1)]
    return [[512, kernel, stride] for kernel, stride in shapes]


@dataclass
class Wav2VecConfig(CodebookConfig):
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
    vq_depth: int = 1
    vq_gamma: float = 0.25

    def __post_init__(self) -> None:
        check_choice("model", self, "aggregator", ("cnn", "gru"))
        check_choice("model", self, "activation", ACTIVATIONS)
        check_choice("model", self, "project_features", ("none", "same", "new"))
        check_choice("model", self, "vq_type", ("none", "gumbel", "kmeans"))
        check_range("model", self, "dropout dropout_features dropout_agg", at_least=0, below=1)
        check_range("model", self, "gru_dim prediction_steps vq_depth", above=0)
        check_range("model", self, "residual_scale", above=0)
        check_range("model", self, "vq_gamma", at_least=0)
        check_layers("model", self, "conv_feature_layers conv_aggregator_layers")
        require(
            all(stride == 1 for _, _, stride in self.conv_aggregator_layers),
            "model.conv_aggregator_layers must have stride 1, so that c has a frame for each of z.",
        )
        width = self.conv_feature_layers[-1][0]
        self.check_codebook(width)
        require(
            self.vq_type != "kmeans" or self.vq_dim in (0, width),
            f"model.vq_dim={self.vq_dim} is impossible for k-means: use 0 or {width}.",
        )
