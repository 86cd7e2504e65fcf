"""Stores timm's logits and input gradients on the bundled photo, for tests that run without PyTorch.

Needs the `benchmarks` extra: python tests/data/make_timm_outputs.py
"""

from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import jtrace

MODELS = ["resnet18.tv_in1k", "resnet50.a1_in1k", "vgg16.tv_in1k", "inception_v3.tv_in1k"]

outputs = {}
for name in MODELS:
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = transform(Image.open(jtrace.sample_photo()).convert("RGB")).requires_grad_()
    logits = model(x[None])[0]
    (gradient,) = torch.autograd.grad(logits.max(), x)
    outputs[f"{name}/logits"] = logits.detach().numpy()
    outputs[f"{name}/input_sample"] = x.detach().permute(1, 2, 0).numpy()[::16, ::16]
    outputs[f"{name}/gradient"] = gradient.permute(1, 2, 0).numpy().astype(np.float16)
np.savez_compressed(Path(__file__).with_name("timm_outputs.npz"), **outputs)
