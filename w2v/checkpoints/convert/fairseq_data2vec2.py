"""data2vec 2.0's audio models from fairseq's checkpoints, with their teacher and decoder."""

import math
from dataclasses import asdict
from typing import Any

from torch import nn

from w2v.checkpoints.convert.fairseq import FairseqFile, parse_layers
from w2v.checkpoints.convert.fairseq_transformer import TransformerReader, conv_norm_of
from w2v.checkpoints.convert.importing import check_fixed, renamed
from w2v.checkpoints.pretrained import Pretrained, settings_in, stored_config
from w2v.models.limits import shapes_only
from w2v.tasks import task_config
from w2v.tasks.data2vec2 import Decoder
from w2v.utils.settings import SAMPLE_RATE, flatten

DATA2VEC2 = "data2vec_multi"  # fairseq's name for it
_AUDIO = "modality_encoders.AUDIO."

# Each maps w2v's settings to fairseq's options. "audio." is short for "modalities.audio.".
_ENCODER_SETTINGS = {
    "width": "embed_dim",
    "heads": "num_heads",
    "norm_epsilon": "norm_eps",
    "dropout": "encoder_dropout",
    "dropout_attention": "attention_dropout",
    "dropout_activation": "activation_dropout",
    "position_layers": "audio.conv_pos_depth",
    "position_groups": "audio.conv_pos_groups",
    "conv_gradient": "audio.local_grad_mult",
}
_TASK_SETTINGS = {
    "masks": "clone_batch",
    "layerdrop": "layerdrop",
    "mask_share": "audio.mask_prob",
    "overlap_share": "audio.mask_prob_adjust",
    "decoder_noise": "audio.mask_noise_std",
    "decoder_width": "audio.decoder.decoder_dim",
    "decoder_layers": "audio.decoder.decoder_layers",
    "decoder_kernel": "audio.decoder.decoder_kernel",
    "decoder_groups": "audio.decoder.decoder_groups",
}
# These switches decide the features, and w2v has only these values of them.
_FIXED_ENCODER = {
    "supported_modality": "AUDIO",
    "layer_norm_first": False,
    "norm_affine": True,
    "audio.num_extra_tokens": 0,
    "audio.conv_pos_pre_ln": False,
    "audio.use_alibi_encoder": True,
    "audio.learned_alibi": False,
    "audio.learned_alibi_scale": True,
    "audio.learned_alibi_scale_per_head": True,
    "audio.learned_alibi_scale_per_layer": False,
}
# Only training reads these, so another value does not stop the encoder from loading.
_OFF_IN_TRAINING = """
    loss_beta loss_scale cls_loss recon_loss shared_decoder ema_encoder_only dropout_input
    layer_norm_target_layer batch_norm_target_layer instance_norm_targets layer_norm_targets
    start_drop_path_rate end_drop_path_rate audio.start_drop_path_rate audio.end_drop_path_rate
    audio.ema_local_encoder audio.inverse_mask audio.mask_prob_min audio.keep_masked_pct
    audio.mask_dropout audio.mask_channel_prob audio.decoder.add_positions_masked
    audio.decoder.add_positions_all
"""
_ON_IN_TRAINING = """
    d2v_loss instance_norm_target_layer audio.encoder_zero_mask audio.decoder.decoder_residual
    audio.decoder.projection_layers
"""
_NAMES = {
    r"convs.(\d+).conv": _AUDIO + r"local_encoder.conv_layers.\1.0",
    "input_norm": _AUDIO + "project_features.1",
    "projection": _AUDIO + "project_features.2",
    "norm": _AUDIO + "context_encoder.norm",
    "alibi_scale": _AUDIO + "alibi_scale",
    r"blocks.(\d+).attention.out": r"blocks.\1.attn.proj",
    r"blocks.(\d+).attention": r"blocks.\1.attn",
    r"blocks.(\d+).feed_forward.0": r"blocks.\1.mlp.fc1",
    r"blocks.(\d+).feed_forward.3": r"blocks.\1.mlp.fc2",
    r"blocks.(\d+).norms.0": r"blocks.\1.norm1",
    r"blocks.(\d+).norms.1": r"blocks.\1.norm2",
    r"decoder.convs.(\d+)": _AUDIO + r"decoder.blocks.\1.0",
    "decoder.projection": _AUDIO + "decoder.proj",
}


class Data2Vec2Reader(TransformerReader):
    def __init__(self, file: FairseqFile) -> None:
        super().__init__(file)
        self.weights |= {f"_ema.{key}": weight for key, weight in file.teacher.items()}
        for key in [key for key in self.weights if ".attn.qkv." in key]:
            thirds = self.weights.pop(key).chunk(3)
            for part, weight in zip(("query", "key", "value"), thirds, strict=True):
                self.weights[key.replace("qkv", part)] = weight
        if file.kind == DATA2VEC2:  # a recogniser has neither teacher nor decoder
            with settings_in(self.path):
                self.outline.task = asdict(task_config(self._task_settings()))

    def architecture(self, model: dict[str, Any], normalize: bool) -> Any:
        options = {key.removeprefix("modalities."): x for key, x in flatten(model).items()}
        self._options = options
        fixed = _FIXED_ENCODER | {"audio.num_alibi_heads": options["num_heads"]}
        check_fixed(self.path, options, {key: (value,) for key, value in fixed.items()})
        settings = {ours: options[key] for ours, key in _ENCODER_SETTINGS.items()}
        taps = options["audio.conv_pos_width"]  # of all positional convolutions together
        settings |= {
            "name": "data2vec2",
            "normalize": normalize,
            "layers": options["audio.prenet_depth"] + options["depth"],
            "feed_forward": int(options["mlp_ratio"] * options["embed_dim"]),
            "position_kernel": max(3, taps // settings["position_layers"]),
            "conv_norm": conv_norm_of(options["audio.extractor_mode"]),
        }
        with settings_in(self.path, _ENCODER_SETTINGS):
            settings["conv_feature_layers"] = parse_layers(options["audio.feature_encoder_spec"])
            config = stored_config(settings)
        norm = r"local_encoder.conv_layers.\1.2" + (".1" if config.conv_norm == "layer" else "")
        self.names = _NAMES | {r"convs.(\d+).norm": _AUDIO + norm}
        for number in range(config.position_layers):
            theirs = f"{_AUDIO}relative_positional_encoder.{number + 1}.0."
            self.names[rf"positions.convs.{number}\."] = theirs
        return config

    def key_of(self, name: str) -> str:
        """fairseq keeps the first blocks in a "prenet", and counts the others from 0 again."""
        prenet = self._options["audio.prenet_depth"]
        key = renamed(name, self.names)
        if not key.startswith("blocks."):
            return key
        _, number, rest = key.split(".", 2)
        later = int(number) - prenet
        return f"blocks.{later}.{rest}" if later >= 0 else f"{_AUDIO}context_encoder.{key}"

    def _task_settings(self) -> dict[str, Any]:
        options = self._options
        stride = math.prod(layer[2] for layer in self.outline.config.conv_feature_layers)
        settings = {ours: options[key] for ours, key in _TASK_SETTINGS.items() if key in options}
        ramp_updates = max(1, options["ema_anneal_end_step"])
        return settings | {
            "name": "data2vec2",
            "mask_ms": 1000 * options["audio.mask_length"] * stride / SAMPLE_RATE,
            "target_blocks": min(options["average_top_k_layers"], options["depth"]),
            "targets": "block" if options.get("end_of_block_targets") else "feed_forward",
            "teacher": {
                "decay": float(options["ema_decay"]),
                "end_decay": float(options["ema_end_decay"]),
                "ramp_share": ramp_updates / max(1, options["max_update"]),
            },
        }

    def take_pre_training_heads(self, pretrained: Pretrained) -> None:
        if self.outline.task.get("name") != "data2vec2":
            return
        pretrained.task = self.outline.task
        options = self._options
        unsupported = [key for key in _OFF_IN_TRAINING.split() if options.get(key)]
        unsupported += [key for key in _ON_IN_TRAINING.split() if options.get(key, 1) != 1]
        if unsupported:
            named = ", ".join(f"{key}={options[key]}" for key in unsupported)
            pretrained.task_problem = (
                f"{self.path} was trained with {named}, which task=data2vec2 lacks. Go on with "
                "another objective, such as task=best_rq_spans."
            )
            return
        model = pretrained.model
        with shapes_only():
            decoder = Decoder(task_config(pretrained.task), model.config.width)
        for name, placeholder in decoder.state_dict(prefix="decoder.").items():
            if self.key_of(name) in self.weights:
                pretrained.heads[name] = self.take(self.key_of(name), placeholder)
        if any(key.startswith("_ema.") for key in self.weights):
            shared = set(nn.ModuleList(model.front_end_modules()).parameters())
            for name, weight in model.named_parameters():
                key = f"_ema.{self.key_of(name)}"
                stored = weight if weight in shared else self.take(key, weight)
                pretrained.heads[f"teacher.model.{name}"] = stored.detach()
