"""Stores Captum's and PAIR saliency's results on the toy models, for tests that run without them.

Needs the `benchmarks` extra: PYTHONPATH=tests python tests/data/make_peer_outputs.py
"""

from pathlib import Path

import jax
import numpy as np
import saliency.core as saliency
import torch
from captum import attr
from torch import nn
from toys import SHAPE, convnet_weights, mlp, normal

x, target = normal(7, *SHAPE), 1
# Stride 2 with "SAME" padding pads only after the image.
network = nn.Sequential(
    nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 5, 3, 2), nn.ReLU(),
    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 4),
)  # fmt: skip
for index, layer in zip((0, 3, 7), convnet_weights().values(), strict=True):
    kernel = layer["kernel"]
    network[index].weight.data = torch.tensor(kernel.T if kernel.ndim == 2 else kernel.transpose(3, 2, 0, 1))
    network[index].bias.data = torch.tensor(layer["bias"])

batch = torch.tensor(x.transpose(2, 0, 1)[None], requires_grad=True)
results = {
    "gradient": attr.Saliency(network).attribute(batch, target, abs=False),
    "input_x_gradient": attr.InputXGradient(network).attribute(batch, target),
    "integrated_gradients": attr.IntegratedGradients(network).attribute(batch, target=target),
    "guided_backprop": attr.GuidedBackprop(network).attribute(batch, target),
    "grad_cam": attr.LayerGradCam(network, network[4]).attribute(batch, target),
    "grad_camfirst": attr.LayerGradCam(network, network[1]).attribute(batch, target),
    "occlusion": attr.Occlusion(network).attribute(batch, (3, 3, 4), (3, 2, 3), target=target)[:, :1],
}
outputs = {name: result.detach()[0].permute(1, 2, 0).squeeze(2).numpy() for name, result in results.items()}

# saliency 0.2.1 passes np.quantile an argument that NumPy has since renamed.
quantile = np.quantile
np.quantile = lambda values, level, interpolation: quantile(values, level, method=interpolation)
gradient = jax.jit(jax.grad(lambda batch: mlp()(batch)[:, target].sum()))


def call_model(batch, **_):
    return {saliency.INPUT_OUTPUT_GRADIENTS: np.asarray(gradient(np.float32(batch)))}


for steps, fraction, distance in [(200, 0.25, 0.02), (20, 0.1, 0.5), (10, 0.5, 1.0)]:
    outputs[f"guided_ig_{steps}"] = saliency.GuidedIG().GetMask(
        x, call_model, x_steps=steps, fraction=fraction, max_dist=distance
    )
np.savez_compressed(Path(__file__).with_name("peer_outputs.npz"), **outputs)
