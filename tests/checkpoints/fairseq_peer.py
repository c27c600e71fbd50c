"""Run by a Python that has fairseq: small random checkpoints, with fairseq's outputs for them."""

import sys
from pathlib import Path

import numpy as np
import torch
from fairseq import tasks
from fairseq.data import Dictionary
from fairseq.models.hubert import HubertConfig
from fairseq.models.hubert.hubert_asr import HubertCtc, HubertCtcConfig
from fairseq.models.wav2vec import Wav2Vec2Config
from fairseq.models.wav2vec.wav2vec2_asr import Wav2Vec2CtcConfig, Wav2VecCtc
from fairseq.tasks.audio_finetuning import AudioFinetuningConfig
from fairseq.tasks.audio_pretraining import AudioPretrainingConfig
from fairseq.tasks.hubert_pretraining import HubertPretrainingConfig
from omegaconf import OmegaConf

SIZES = {"encoder_layers": 2, "encoder_embed_dim": 16, "encoder_ffn_embed_dim": 24, "final_dim": 6}
SIZES |= {"encoder_attention_heads": 2, "conv_pos": 6, "conv_pos_groups": 2}
LAYOUTS = {
    "base": {"conv_feature_layers": "[(8,10,5)] + [(8,3,2)] * 4 + [(12,2,2)] * 2"},
    "large": {  # the widths are equal, so it has no projection
        "conv_feature_layers": "[(8,10,5)] + [(8,3,2)] * 4 + [(16,2,2)] * 2",
        "extractor_mode": "layer_norm",
        "layer_norm_first": True,
        "conv_bias": True,
    },
}


def options(schema, name, **values):
    defaults = OmegaConf.to_container(OmegaConf.structured(schema), enum_to_str=True)
    return defaults | values | {"_name": name}


def write(name, model, cfg, task_state, outputs):
    for parameter in model.eval().parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    torch.save({"cfg": cfg, "model": model.state_dict(), "task_state": task_state}, f"{name}.pt")
    with torch.no_grad():
        np.savez(f"{name}.npz", **outputs())


def write_pair(kind, layout, audio):
    normalize = layout == "large"
    source = torch.nn.functional.layer_norm(audio, audio.shape) if normalize else audio
    data = {"data": ".", "normalize": normalize}
    sizes = SIZES | LAYOUTS[layout]
    if kind == "hubert":
        labels = {"labels": ["ltr"], "label_rate": 50, "label_dir": "."}
        task = options(HubertPretrainingConfig, "hubert_pretraining", **data, **labels)
        model = options(HubertConfig, kind, **sizes)
        tuning = task | {"fine_tuning": True}
    else:
        task = options(AudioPretrainingConfig, "audio_pretraining", **data)
        model = options(Wav2Vec2Config, kind, quantize_targets=True, latent_vars=5, **sizes)
        tuning = options(AudioFinetuningConfig, "audio_finetuning", labels="ltr", **data)
    common = {"common": {"tpu": False}}
    cfg = OmegaConf.create({"model": model, "task": task} | common)
    for key in [key for key in task if str(task[key]).startswith("${")]:
        del cfg.task[key], tuning[key]
    pre_training = tasks.setup_task(cfg.task)
    encoder = pre_training.build_model(cfg.model)

    def layers():
        if kind == "hubert":
            first = encoder.extract_features(source, output_layer=1)[0]
            return {"block.0": first, "c": encoder.extract_features(source)[0]}
        first = encoder.extract_features(source, None, layer=0)["x"]
        return {"block.0": first, "c": encoder.extract_features(source, None)["x"]}

    write(f"{kind}-{layout}", encoder, cfg, pre_training.state_dict(), layers)

    schema, build, name = {
        "hubert": (HubertCtcConfig, HubertCtc, "hubert_ctc"),
        "wav2vec2": (Wav2Vec2CtcConfig, Wav2VecCtc, "wav2vec_ctc"),
    }[kind]
    head = options(schema, name, w2v_args=cfg, w2v_path="", data=".", autoregressive=False)
    head |= {"normalize": normalize, "ddp_backend": "c10d"}
    tuned = OmegaConf.create({"model": head, "task": tuning} | common)
    fine_tuning = tasks.setup_task(tuned.task)
    assert isinstance(fine_tuning.target_dictionary, Dictionary)
    recogniser = build.build_model(tuned.model, fine_tuning)

    def logits():
        out = recogniser(source=source, padding_mask=None)["encoder_out"]
        return {"logits": out.transpose(0, 1)}

    write(f"{name}-{layout}", recogniser, tuned, fine_tuning.state_dict(), logits)


if __name__ == "__main__":
    torch.manual_seed(0)
    Path("dict.ltr.txt").write_text("| 9\nE 8\nT 7\n' 1\n")
    for kind in ("wav2vec2", "hubert"):
        for layout in LAYOUTS:
            write_pair(kind, layout, torch.from_numpy(np.load(sys.argv[1])))
    Path("dict.ltr.txt").unlink()
