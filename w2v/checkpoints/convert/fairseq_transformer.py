"""wav2vec 2.0 and HuBERT from fairseq's checkpoints, pre-trained or fine-tuned with CTC."""

from pathlib import Path
from typing import Any

import torch

from w2v.checkpoints.convert.fairseq import FairseqFile, kind_of, parse_layers, section
from w2v.checkpoints.convert.importing import ForeignReader, check_fixed, ctc_vocabulary, outline_of
from w2v.checkpoints.convert.inert_pickle import plain
from w2v.checkpoints.pretrained import Pretrained, settings_in, stored_config
from w2v.errors import require
from w2v.models import Wav2Vec2Config
from w2v.text.lexicon import read_tokens

_ENCODERS = ("wav2vec2", "hubert")  # the same names as w2v's
_RECOGNISERS = ("wav2vec_ctc", "hubert_ctc")
TRANSFORMERS = (*_ENCODERS, *_RECOGNISERS)
_BODY = "w2v_encoder.w2v_model."
_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]  # a dictionary's first four; <s> is the blank

# Maps each of w2v's settings to fairseq's name for it, and fairseq's default.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "width": ("encoder_embed_dim", 768),
    "layers": ("encoder_layers", 12),
    "heads": ("encoder_attention_heads", 12),
    "feed_forward": ("encoder_ffn_embed_dim", 3072),
    "dropout": ("dropout", 0.1),
    "dropout_attention": ("attention_dropout", 0.1),
    "dropout_activation": ("activation_dropout", 0.0),
    "dropout_inputs": ("dropout_input", 0.0),
    "conv_bias": ("conv_bias", False),
    "position_kernel": ("conv_pos", 128),
    "position_groups": ("conv_pos_groups", 16),
    "norm_first": ("layer_norm_first", False),
    "vq_vars": ("latent_vars", 320),
    "vq_groups": ("latent_groups", 2),
}
_FIXED: dict[str, tuple[Any, ...]] = {
    "activation_fn": ("gelu",),
    "layer_type": ("transformer",),
    "pos_conv_depth": (1,),
    "quantize_input": (False,),
}
_BLOCK = r"encoder.layers.\1."
_NAMES = {
    r"convs.(\d+).conv": r"feature_extractor.conv_layers.\1.0",
    "input_norm": "layer_norm",
    "projection": "post_extract_proj",
    "mask_vector": "mask_emb",
    "positions.gain": "encoder.pos_conv.0.weight_g",
    "positions.direction": "encoder.pos_conv.0.weight_v",
    "positions.bias": "encoder.pos_conv.0.bias",
    "positions.norm": "encoder.pos_conv.0",
    "positions.conv": "encoder.pos_conv.1",
    "norm": "encoder.layer_norm",
    r"blocks.(\d+).attention.(q|k|v|out)[a-z]*": _BLOCK + r"self_attn.\2_proj",
    r"blocks.(\d+).feed_forward.0": _BLOCK + "fc1",
    r"blocks.(\d+).feed_forward.3": _BLOCK + "fc2",
    r"blocks.(\d+).norms.0": _BLOCK + "self_attn_layer_norm",
    r"blocks.(\d+).norms.1": _BLOCK + "final_layer_norm",
}
_PRE_TRAINING_HEADS = {
    "predictor": "final_proj",
    "target_projection": "project_q",
    "quantizer.codebook": "quantizer.vars",
    "quantizer.logits": "quantizer.weight_proj",
}


class TransformerReader(ForeignReader):
    pre_training_heads = _PRE_TRAINING_HEADS
    ctc_head = "w2v_encoder.proj"
    described_by = "its own options"

    def __init__(self, file: FairseqFile) -> None:
        self.path = file.path
        self.files = [file.path, *file.path.parent.glob("dict.*.txt")]
        self.weights = {name.removeprefix(_BODY): weight for name, weight in file.weights.items()}
        task = section(file.options, "task")
        rate = task.get("sample_rate") or 16_000
        require(rate == 16_000, f"{self.path} is for audio at {rate} Hz, and w2v works at 16 kHz.")
        normalize = task.get("normalize", section(file.options, "model").get("normalize", False))
        config = self.architecture(encoder_options(file), normalize)
        head = self.weights.get(f"{self.ctc_head}.weight")
        vocabulary = {} if head is None else self._vocabulary(file, len(head))
        self.outline = outline_of(config, vocabulary, "quantizer.vars" in self.weights)

    def architecture(self, model: dict[str, Any], normalize: bool) -> Any:
        """The encoder's config, from fairseq's options for it. It sets `names` too."""
        config = _architecture(self.path, model, normalize)
        norm = r"feature_extractor.conv_layers.\1.2" + (".1" if config.conv_norm == "layer" else "")
        self.names = _NAMES | {r"convs.(\d+).norm": norm}
        return config

    def load(self) -> Pretrained:
        # fairseq has no projection between equal widths. A block's weight confirms the width
        # first, so that damaged options cannot ask for a huge matrix.
        width = self.outline.config.width
        queries = self.weights.get("encoder.layers.0.self_attn.q_proj.weight", torch.empty(0))
        if self.outline.config.conv_feature_layers[-1][0] == width and queries.numel() == width**2:
            self.weights.setdefault("post_extract_proj.weight", torch.eye(width))
            self.weights.setdefault("post_extract_proj.bias", torch.zeros(width))
        return super().load()

    def _vocabulary(self, file: FairseqFile, outputs: int) -> dict[str, Any]:
        """From the dictionary in the file or beside it. Without one, it is empty."""
        labels = section(file.options, "task").get("labels") or "ltr"  # the transcripts' extension
        labels = labels[0] if isinstance(labels, list) else labels  # HuBERT has a list of them
        names = (plain(file.task_state.get("target_dictionary")) or {}).get("symbols")
        source = self.path if names else self.path.with_name(f"dict.{labels}.txt")
        if not source.is_file():
            self.head_problem = (
                f"{self.path} has a trained CTC head, but no dictionary to name its outputs. Put "
                f"the one that it was trained with beside it, as {source}."
            )
            return {}
        names = names or _SPECIAL_TOKENS + [row[0] for row in read_tokens(str(source))]
        require(
            len(names) == outputs and all(isinstance(name, str) for name in names),
            f"{source} gives {len(names)} tokens, counting fairseq's own 4, and the head in "
            f"{self.path} has {outputs}. Use the dictionary that it was trained with.",
        )
        # SentencePiece marks the start of a word with U+2581.
        has_pieces = any(name.startswith("\u2581") for name in names)
        separator = "|" if "|" in names else "\u2581" if has_pieces else ""
        return ctc_vocabulary(names, 0, separator, source, spaced=not separator and labels != "ltr")


def encoder_options(file: FairseqFile) -> dict[str, Any]:
    """A recogniser keeps those of the pre-training that it began with."""
    model = section(file.options, "model")
    return section(model.get("w2v_args") or {}, "model") if file.kind in _RECOGNISERS else model


def conv_norm_of(extractor_mode: str) -> str:
    return {"default": "group", "layer_norm": "layer"}.get(extractor_mode, extractor_mode)


def _architecture(path: Path, model: dict[str, Any], normalize: bool) -> Wav2Vec2Config:
    kind = kind_of(model)
    require(
        kind in _ENCODERS,
        f"{path} is fine-tuned from {kind or 'an encoder that it does not describe'}. "
        "w2v loads those whose w2v_args are of wav2vec 2.0, HuBERT or data2vec 2.0.",
    )
    theirs = {key: value for key, value in model.items() if value is not None}
    check_fixed(path, theirs, _FIXED)

    settings = {ours: theirs.get(key, default) for ours, (key, default) in _SETTINGS.items()}
    settings |= {"name": kind, "normalize": normalize, "normalize_epsilon": 1e-5}
    settings["conv_norm"] = conv_norm_of(theirs.get("extractor_mode", "default"))
    settings["final_dim"] = theirs.get("final_dim") or settings["width"]
    settings["vq_dim"] = 0
    settings["vq_type"] = "none"
    if kind == "hubert":
        settings["position_batch_norm"] = theirs.get("conv_pos_batch_norm", False)
    elif theirs.get("quantize_targets"):
        settings["vq_dim"] = theirs.get("latent_dim") or settings["final_dim"]
        settings["vq_type"] = "gumbel"
    with settings_in(path, {ours: key for ours, (key, _) in _SETTINGS.items()}):
        if layers := theirs.get("conv_feature_layers"):
            settings["conv_feature_layers"] = parse_layers(layers)
        return stored_config(settings)
