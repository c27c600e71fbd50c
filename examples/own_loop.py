"""Train a recogniser in a plain PyTorch loop, then hand it back to w2v.

Usage: python own_loop.py RECOGNISER AUDIO.wav "ITS WORDS" OUT.pt
The audio is mono at 16 kHz, and the recogniser one that CTC trained on letters.
"""

import sys

import soundfile as sf
import torch
import torch.nn.functional as F

import w2v

checkpoint, path, text, out = sys.argv[1:]
model = w2v.load(checkpoint).train()
audio = torch.from_numpy(sf.read(path, dtype="float32")[0])

tokens = model.vocabulary["tokens"]
letters = tokens["separator"].join(text.lower().split())
labels = torch.tensor([[tokens["names"].index(letter) for letter in letters]])

optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for _ in range(100):
    logits, frames = model.layer("logits", audio[None])  # [1, T, tokens]
    scores = logits.log_softmax(2).transpose(0, 1)
    loss = F.ctc_loss(scores, labels, frames, torch.tensor([labels.shape[1]]), tokens["blank"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(w2v.transcribe(model, audio)[0].text)
w2v.save(model, out)
