"""Scores a map that Captum made against TRACE. Needs the `benchmarks` extra. Usage: score_captum.py [PIXELS]"""

import sys

import jax
import numpy as np
import timm
import torch
from captum.attr import IntegratedGradients

import jtrace

model = jtrace.models.load("resnet18")
size = int(sys.argv[1]) if len(sys.argv) > 1 else 224
x = jax.image.resize(model.preprocess(jtrace.read_image(jtrace.sample_photo())), (size, size, 3), "bilinear")
best = jtrace.trace(model, x, budget=1000, progress=True)

network = timm.create_model("resnet18.tv_in1k", pretrained=True).eval()  # the same weights
batch = torch.tensor(np.asarray(x)).permute(2, 0, 1)[None]
theirs = IntegratedGradients(network).attribute(batch, target=int(best.target), internal_batch_size=8)
values = theirs[0].permute(1, 2, 0)  # jtrace takes one example, channels last

print(f"Deletion area: {jtrace.deletion(model, x, values, best.target).auc:.3f}")
print(f"Normalised score: {jtrace.normalized_score(model, x, values, best):.2f}")
