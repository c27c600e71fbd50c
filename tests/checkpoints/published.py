"""Small random models of each published family, saved by transformers."""

import argparse
import json
import re

import torch
import transformers as tf

TOKENS = ["<pad>", "<unk>", "|", *"EHINORSTX"]
_BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_BLOCKS |= {"intermediate_size": 24, "vocab_size": len(TOKENS)}
_WAVEFORM = {"conv_dim": [8] * 6 + [12], "num_conv_pos_embedding_groups": 2}
_WAVEFORM |= {"num_conv_pos_embeddings": 6}
_LARGE = _WAVEFORM | {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
_BUCKETS = {"num_buckets": 12, "max_bucket_distance": 15}  # so that short audio reaches them all
_BERT = {"left_max_position_embeddings": 6, "right_max_position_embeddings": 2}
_BERT |= {"conv_depthwise_kernel_size": 5}

# transformers' name, and the switches.
VARIANTS = {
    "xls-r": ("Wav2Vec2", _LARGE | {"conv_bias": True}),
    "mms": ("Wav2Vec2", _LARGE | {"conv_bias": True, "adapter_attn_dim": 3}),
    "hubert": ("Hubert", _WAVEFORM),
    "hubert-large": ("Hubert", _LARGE | {"adapter_attn_dim": 3, "mask_time_prob": 0.0}),
    "hubert-no-input-norm": ("Hubert", _WAVEFORM | {"feat_proj_layer_norm": False}),
    "hubert-batch-norm": ("Hubert", _WAVEFORM | {"conv_pos_batch_norm": True}),
    "wavlm": ("WavLM", _WAVEFORM | _BUCKETS),
    "wavlm-large": ("WavLM", _LARGE | {"num_conv_pos_embeddings": 7}),
    "data2vec": ("Data2VecAudio", _WAVEFORM | {"num_conv_pos_embeddings": 3}),
    "data2vec-even": ("Data2VecAudio", _WAVEFORM | {"conv_pos_kernel_size": 4, "conv_bias": True}),
    "w2v-bert": ("Wav2Vec2Bert", _BERT),
    "w2v-bert-adapter": ("Wav2Vec2Bert", {"add_adapter": True}),
    "w2v-bert-adapters": ("Wav2Vec2Bert", _BERT | {"add_adapter": True, "num_adapter_layers": 2}),
}


def save_variant(variant, folder, head="ForCTC", **changes):
    """Returns the model and its feature extractor."""
    kind, switches = VARIANTS[variant]
    torch.manual_seed(0)
    config = getattr(tf, f"{kind}Config")(**_BLOCKS | switches | changes)
    model = getattr(tf, kind + head)(config).eval()
    for name, weight in model.state_dict().items():  # fresh norms and biases would hide mistakes
        if weight.is_floating_point():
            noise = 0.2 * torch.randn_like(weight)
            weight += noise.abs() if name.endswith("running_var") else noise
    model.save_pretrained(folder)
    extractor = tf.Wav2Vec2FeatureExtractor(do_normalize=variant != "hubert")
    if kind == "Wav2Vec2Bert":
        extractor = tf.SeamlessM4TFeatureExtractor(padding_value=1.0)
    extractor.save_pretrained(folder)
    if head == "ForCTC":
        (folder / "vocab.json").write_text(json.dumps(labels_of(TOKENS)))
    return model, extractor


def labels_of(tokens):
    return {token: label for label, token in enumerate(tokens)}


_FAIRSEQS_NAMES = {
    r"^(wav2vec2|hubert)\.": "",
    r"(conv_layers\.\d+)\.conv": r"\1.0",
    "feature_projection.layer_norm": "layer_norm",
    "feature_projection.projection": "post_extract_proj",
    "masked_spec_embed": "mask_emb",
    "pos_conv_embed.conv": "pos_conv.0",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
    r"\.attention\.": ".self_attn.",
    r"(encoder\.layers\.\d+)\.layer_norm": r"\1.self_attn_layer_norm",
    "feed_forward.intermediate_dense": "fc1",
    "feed_forward.output_dense": "fc2",
    "codevectors": "vars",
    "project_hid": "final_proj",
}


def as_fairseq(model, normalize=False, namespace=False):
    """The contents of fairseq's file for transformers' wav2vec 2.0 or HuBERT."""
    config = model.config
    large = config.do_stable_layer_norm
    names = _FAIRSEQS_NAMES | {r"(conv_layers\.\d+)\.layer_norm": r"\1.2.1" if large else r"\1.2"}
    weights = dict(model.state_dict())
    for old, new in names.items():
        weights = {re.sub(old, new, name): weight for name, weight in weights.items()}
    layers = zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True)
    options = {"encoder_layers": 2, "encoder_embed_dim": 16, "encoder_ffn_embed_dim": 24}
    options |= {"encoder_attention_heads": 2, "conv_pos": 6, "conv_pos_groups": 2, "final_dim": 6}
    options |= {"quantize_targets": True, "latent_vars": 5, "latent_dim": 8}
    options |= {"conv_feature_layers": str(list(layers)), "conv_bias": config.conv_bias}
    options |= {"extractor_mode": "layer_norm" if large else "default", "layer_norm_first": large}

    def whole(name, options):
        if namespace:
            return argparse.Namespace(arch=name, normalize=normalize, **options)
        return {"model": options | {"_name": name}, "task": {"normalize": normalize}}

    settings = whole(config.model_type, options)
    if "lm_head.bias" in weights:
        weights = {f"w2v_encoder.w2v_model.{name}": weight for name, weight in weights.items()}
        weights = {name.replace("w2v_model.lm_head", "proj"): w for name, w in weights.items()}
        name = "hubert_ctc" if config.model_type == "hubert" else "wav2vec_ctc"
        settings = whole(name, {"w2v_args": settings})
    return {"args" if namespace else "cfg": settings, "model": weights}
