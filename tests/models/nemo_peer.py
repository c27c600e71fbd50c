"""Run by NeMo's own Python: writes what NeMo makes of audio, a mask and negatives."""

import sys

import torch
from nemo.collections.asr import modules
from nemo.collections.asr.losses.ssl_losses.contrastive import ContrastiveLoss

given = torch.load(sys.argv[1])
torch.manual_seed(0)
features = modules.AudioToMelSpectrogramPreprocessor(
    window_size=0.025, features=80, n_fft=512, dither=0.0, pad_to=0
).eval()
encoder = modules.ConformerEncoder(
    feat_in=80, n_layers=2, d_model=16, n_heads=2, subsampling_conv_channels=4,
    conv_kernel_size=5, conv_norm_type="layer_norm",
).eval()  # fmt: skip
decoder = modules.ConvASRDecoderReconstruction(feat_in=16, feat_hidden=8, feat_out=8).eval()
loss = ContrastiveLoss(80, 8, combine_time_steps=4, num_negatives=given["negatives"].shape[1])
parts = torch.nn.ModuleDict({"encoder": encoder, "decoder": decoder, "loss": loss})
for parameter in parts.parameters():
    parameter.data += 0.1 * torch.randn_like(parameter)
torch.multinomial = lambda *_, **__: given["negatives"]

with torch.no_grad():
    lengths = torch.tensor([given["audio"].shape[1]] * len(given["audio"]))
    clean, frames = features(input_signal=given["audio"], length=lengths)
    clean = clean[..., : frames[0]]
    mask = given["mask"].repeat_interleave(4, 1)[:, None].expand_as(clean).float()
    c = encoder(audio_signal=clean, length=frames)[0]
    predictions = decoder(encoder_output=encoder(audio_signal=clean * (1 - mask), length=frames)[0])
    total = loss(spectrograms=clean, spec_masks=mask, decoder_outputs=predictions)
total = total * len(clean) / loss.multiplier
torch.save({"weights": parts.state_dict(), "mel": clean.mT, "c": c.mT, "loss": total}, sys.argv[2])
