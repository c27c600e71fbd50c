"""What transformers calls each encoder's settings and weights."""

from dataclasses import dataclass, field
from typing import Any

from w2v.models.w2v_bert import BINS, JOINED


@dataclass(frozen=True)
class Family:
    name: str  # of w2v's encoder
    classes: str  # how the names of transformers' classes begin
    body: str  # what a model with a head puts before its encoder's weights
    settings: dict[str, tuple[str, Any]]  # by w2v's name: transformers' name and default
    fixed: dict[str, tuple[Any, ...]]  # the values that w2v can load; the default is first
    names: dict[str, str]  # of the weights, in the form of `importing.Names`
    preprocessor: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # likewise fixed


CONV_KEYS = ("conv_dim", "conv_kernel", "conv_stride")
PRE_TRAINING_HEADS = {
    "predictor": "project_hid",
    "target_projection": "project_q",
    "quantizer.codebook": "quantizer.codevectors",
    "quantizer.logits": "quantizer.weight_proj",
}

_SIZES: dict[str, tuple[str, Any]] = {
    "width": ("hidden_size", 768),
    "layers": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "feed_forward": ("intermediate_size", 3072),
    "dropout": ("hidden_dropout", 0.1),
    "dropout_attention": ("attention_dropout", 0.1),
    "dropout_activation": ("activation_dropout", 0.1),
    "dropout_inputs": ("feat_proj_dropout", 0.0),
    "conv_bias": ("conv_bias", False),
    "position_groups": ("num_conv_pos_embedding_groups", 16),
}
_LAYOUT = _SIZES | {
    "conv_norm": ("feat_extract_norm", "group"),
    "position_kernel": ("num_conv_pos_embeddings", 128),
    "norm_first": ("do_stable_layer_norm", False),
}
_ADAPTERS = {"adapter_width": ("adapter_attn_dim", None)}
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("gelu",),
    "feat_extract_activation": ("gelu",),
    "layer_norm_eps": (1e-5,),
    "add_adapter": (False,),
}

_BLOCK = r"encoder.layers.\1."
_POSITIONS = "encoder.pos_conv_embed."
_PROJECTION = {
    "input_norm": "feature_projection.layer_norm",
    "projection": "feature_projection.projection",
    "mask_vector": "masked_spec_embed",
}
_NAMES = _PROJECTION | {
    r"convs.(\d+).conv": r"feature_extractor.conv_layers.\1.conv",
    r"convs.(\d+).norm": r"feature_extractor.conv_layers.\1.layer_norm",
    "positions.gain": _POSITIONS + "conv.weight_g",
    "positions.direction": _POSITIONS + "conv.weight_v",
    "positions.bias": _POSITIONS + "conv.bias",
    "norm": "encoder.layer_norm",
    r"blocks.(\d+).attention.(q|k|v|out)[a-z]*": _BLOCK + r"attention.\2_proj",
    r"blocks.(\d+).feed_forward.0": _BLOCK + "feed_forward.intermediate_dense",
    r"blocks.(\d+).feed_forward.3": _BLOCK + "feed_forward.output_dense",
    r"blocks.(\d+).norms.0": _BLOCK + "layer_norm",
    r"blocks.(\d+).norms.1": _BLOCK + "final_layer_norm",
    r"blocks.(\d+).adapter.0": _BLOCK + "adapter_layer.norm",
    r"blocks.(\d+).adapter.1": _BLOCK + "adapter_layer.linear_1",
    r"blocks.(\d+).adapter.3": _BLOCK + "adapter_layer.linear_2",
}

WAV2VEC2 = Family(
    name="wav2vec2",
    classes="Wav2Vec2",
    body="wav2vec2.",
    settings=_LAYOUT
    | _ADAPTERS
    | {
        "final_dim": ("proj_codevector_dim", 256),
        "vq_vars": ("num_codevectors_per_group", 320),
        "vq_groups": ("num_codevector_groups", 2),
        "vq_dim": ("codevector_dim", 256),
    },
    fixed=_FIXED,
    names=_NAMES,
)

_HUBERT = Family(
    name="hubert",
    classes="Hubert",
    body="hubert.",
    settings=_LAYOUT
    | _ADAPTERS
    | {
        "input_norm": ("feat_proj_layer_norm", True),
        "position_batch_norm": ("conv_pos_batch_norm", False),
    },
    fixed=_FIXED,
    names=_NAMES
    | {"positions.norm": _POSITIONS + "batch_norm", "positions.conv": _POSITIONS + "conv"},
)

_WAVLM = Family(
    name="wavlm",
    classes="WavLM",
    body="wavlm.",
    settings=_LAYOUT | {"buckets": ("num_buckets", 320), "farthest": ("max_bucket_distance", 800)},
    fixed=_FIXED,
    names=_NAMES
    | {
        "distance_bias": "encoder.layers.0.attention.rel_attn_embed",
        r"blocks.(\d+).attention.gate_gain": _BLOCK + "attention.gru_rel_pos_const",
        r"blocks.(\d+).attention.gate": _BLOCK + "attention.gru_rel_pos_linear",
    },
)

_DATA2VEC = Family(
    name="data2vec",
    classes="Data2VecAudio",
    body="data2vec_audio.",
    settings=_SIZES
    | {
        "position_kernel": ("conv_pos_kernel_size", 19),
        "position_layers": ("num_conv_pos_embeddings", 5),
    },
    fixed=_FIXED,
    names=_NAMES | {r"positions.convs.(\d+)": _POSITIONS + r"layers.\1.conv"},
)

_ADAPTER = r"adapter.layers.\1."
_W2V_BERT = Family(
    name="w2v_bert",
    classes="Wav2Vec2Bert",
    body="wav2vec2_bert.",
    settings={
        "width": ("hidden_size", 1024),
        "layers": ("num_hidden_layers", 24),
        "heads": ("num_attention_heads", 16),
        "feed_forward": ("intermediate_size", 4096),
        "dropout": ("hidden_dropout", 0.0),
        "dropout_attention": ("attention_dropout", 0.0),
        "dropout_inputs": ("feat_proj_dropout", 0.0),
        "dropout_conv": ("conformer_conv_dropout", 0.1),
        "kernel": ("conv_depthwise_kernel_size", 31),
        "farthest_back": ("left_max_position_embeddings", 64),
        "farthest_ahead": ("right_max_position_embeddings", 8),
        "adapter_layers": ("num_adapter_layers", 1),
    },
    fixed={
        "hidden_act": ("swish", "silu"),
        "layer_norm_eps": (1e-5,),
        "feature_projection_input_dim": (BINS * JOINED,),
        "position_embeddings_type": ("relative_key",),
        "use_intermediate_ffn_before_adapter": (False,),
        "adapter_act": ("relu",),
        "adapter_kernel_size": (3,),
        "adapter_stride": (2,),
    },
    preprocessor={"num_mel_bins": (BINS,), "stride": (JOINED,)},
    names=_PROJECTION
    | {
        r"blocks.(\d+).first.0": _BLOCK + "ffn1.intermediate_dense",
        r"blocks.(\d+).first.3": _BLOCK + "ffn1.output_dense",
        r"blocks.(\d+).attention.(q|k|v|out)[a-z]*": _BLOCK + r"self_attn.linear_\2",
        r"blocks.(\d+).attention.distance_keys": _BLOCK + "self_attn.distance_embedding.weight",
        r"blocks.(\d+).conv.gate": _BLOCK + "conv_module.pointwise_conv1",
        r"blocks.(\d+).conv.depthwise": _BLOCK + "conv_module.depthwise_conv",
        r"blocks.(\d+).conv.norm": _BLOCK + "conv_module.depthwise_layer_norm",
        r"blocks.(\d+).conv.out": _BLOCK + "conv_module.pointwise_conv2",
        r"blocks.(\d+).last.0": _BLOCK + "ffn2.intermediate_dense",
        r"blocks.(\d+).last.3": _BLOCK + "ffn2.output_dense",
        r"blocks.(\d+).norms.0": _BLOCK + "ffn1_layer_norm",
        r"blocks.(\d+).norms.1": _BLOCK + "self_attn_layer_norm",
        r"blocks.(\d+).norms.2": _BLOCK + "conv_module.layer_norm",
        r"blocks.(\d+).norms.3": _BLOCK + "ffn2_layer_norm",
        r"blocks.(\d+).norms.4": _BLOCK + "final_layer_norm",
        r"adapter.(\d+).residual.norm": _ADAPTER + "residual_layer_norm",
        r"adapter.(\d+).residual.conv": _ADAPTER + "residual_conv",
        r"adapter.(\d+).attended.norm": _ADAPTER + "self_attn_layer_norm",
        r"adapter.(\d+).attended.conv": _ADAPTER + "self_attn_conv",
        r"adapter.(\d+).attention.(q|k|v|out)[a-z]*": _ADAPTER + r"self_attn.linear_\2",
        r"adapter.(\d+).norm": _ADAPTER + "ffn_layer_norm",
        r"adapter.(\d+).feed_forward.0": _ADAPTER + "ffn.intermediate_dense",
        r"adapter.(\d+).feed_forward.3": _ADAPTER + "ffn.output_dense",
    },
)

# By config.json's model_type.
FAMILIES = {
    "wav2vec2": WAV2VEC2,
    "hubert": _HUBERT,
    "wavlm": _WAVLM,
    "data2vec-audio": _DATA2VEC,
    "wav2vec2-bert": _W2V_BERT,
}
