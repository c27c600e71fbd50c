"""The wav2vec architecture's settings, under fairseq's names. The defaults are the large model."""

from dataclasses import dataclass

from w2v.errors import require
from w2v.models.limits import MOST_CHANNELS, MOST_LAYERS, check_convolutions, check_waveform_layers
from w2v.models.quantizers import CodebookConfig
from w2v.ops.norm import ACTIVATIONS
from w2v.utils.settings import check_choice, check_layers, check_limit, check_range, setting


def _large_encoder() -> list[list[int]]:
    shapes = [(10, 5), (8, 4), (4, 2), (4, 2), (4, 2), (1, 1), (1, 1)]
    return [[512, kernel, stride] for kernel, stride in shapes]


@dataclass
class Wav2VecConfig(CodebookConfig):
    name: str = "wav2vec"
    conv_feature_layers: list[list[int]] = setting(
        _large_encoder(), "[channels, kernel, stride] of each layer up to z"
    )
    conv_aggregator_layers: list[list[int]] = setting(
        [[512, kernel, 1] for kernel in range(2, 14)], "[channels, kernel, 1] of each layer up to c"
    )
    aggregator: str = setting("cnn", "cnn or gru")
    gru_dim: int = setting(512, "width of the GRU aggregator")
    activation: str = setting("relu", "relu or gelu")
    log_compression: bool = setting(True, "z is log(1 + |x|)")
    skip_connections_feat: bool = setting(False, "residual connections before z")
    skip_connections_agg: bool = setting(True, "residual connections in the aggregator")
    residual_scale: float = setting(0.5, "a residual sum is scaled by the root of this")
    no_conv_bias: bool = setting(False, "no bias in the aggregator's convolutions")
    agg_zero_pad: bool = setting(False, "pad the aggregator with zeros, not with the first frame")
    non_affine_group_norm: bool = setting(False, "norms without gain and bias")
    dropout: float = setting(0.0, "in the aggregator and on predictions", training_only=True)
    dropout_features: float = setting(0.0, "on the aggregator's input", training_only=True)
    dropout_agg: float = setting(0.0, "on c", training_only=True)
    prediction_steps: int = setting(12, "future frames that the task predicts")
    project_features: str = setting(
        "none", "targets pass an aggregator: none, the same or a new one"
    )
    vq_depth: int = setting(1, "layers that compute the Gumbel logits")
    vq_gamma: float = setting(0.25, "weight of k-means' commitment term", training_only=True)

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
        check_limit("model", self, "gru_dim", MOST_CHANNELS)
        check_limit("model", self, "prediction_steps vq_depth", MOST_LAYERS)
        check_waveform_layers("model.conv_feature_layers", self.conv_feature_layers)
        check_convolutions("model.conv_aggregator_layers", self.conv_aggregator_layers)
