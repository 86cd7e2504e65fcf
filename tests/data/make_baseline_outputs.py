"""Stores what Captum, Zennit and Quantus give for the network in residual.py, for tests that run without them.

Needs the `benchmarks` extra: PYTHONPATH=tests python tests/data/make_baseline_outputs.py
"""

from pathlib import Path

import numpy as np
import quantus
import torch
from captum import attr, metrics
from captum._utils.models.linear_model import SkLearnRidge
from quantus.functions.perturb_func import noisy_linear_imputation
from residual import REFERENCE, REGION, VALUES, WEIGHTS, X
from torch import nn
from zennit import attribution, canonizers, composites, layer, rules, types

TARGET = 1


def convolution(name):
    kernel = torch.tensor(WEIGHTS[name]["kernel"]).permute(3, 2, 0, 1)
    conv, norm = nn.Conv2d(kernel.shape[1], 4, 3, padding=1, bias=False), nn.BatchNorm2d(4, eps=1e-12)
    conv.weight.data = kernel.contiguous()
    norm.weight.data, norm.bias.data = (torch.tensor(WEIGHTS[name][part]) for part in ("scale", "shift"))
    return conv, norm


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        # Captum's DeepLift is complete only with an operation between a ReLU and a max pooling. This one does nothing.
        self.stem = nn.Sequential(*convolution("stem"), nn.ReLU(), nn.AvgPool2d(1), nn.MaxPool2d(2))
        self.branch, self.sum = nn.Sequential(*convolution("inner"), nn.Tanh(), *convolution("outer")), layer.Sum()
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
        self.head[3].weight.data, self.head[3].bias.data = (torch.tensor(one.T) for one in WEIGHTS["head"].values())

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.sum(torch.stack([x, self.branch(x)], -1)))


def tensor(image):
    return torch.tensor(image.transpose(2, 0, 1)[None].copy())


def relevance(composite):
    with attribution.Gradient(network, composite) as explain:
        return explain(x.clone(), lambda logits: logits * torch.eye(3)[[TARGET]])[1]


def closeness(_, __, mask, **___):
    return float(torch.exp(-((1 - mask.float().mean().sqrt()) ** 2) / (2 * 0.25**2)))


def perturb(inputs):
    noise = 0.2 * torch.randn_like(inputs)
    return noise, inputs - noise


torch.manual_seed(0)
np.random.seed(0)
network, x, reference = Network().eval(), tensor(X), tensor(REFERENCE)
merging = {"canonizers": [canonizers.SequentialMergeBatchNorm()]}
everywhere = [*composites.layer_map_base(), (types.Linear, rules.Epsilon(0.1))]
patches = torch.arange(16).reshape(4, 4).repeat_interleave(3, 0).repeat_interleave(3, 1)[None, None]
masks = {"target": TARGET, "feature_mask": patches, "perturbations_per_eval": 500}
maps = {
    "deep_lift": attr.DeepLift(network).attribute(x, reference, TARGET),
    "lrp_composite": relevance(composites.EpsilonPlusFlat(**merging)),
    "lrp_epsilon": relevance(composites.LayerMapComposite(everywhere, **merging)),
    "shapley": attr.ShapleyValueSampling(network).attribute(x, n_samples=3000, **masks),
    "kernel_shap": attr.KernelShap(network).attribute(x, n_samples=100_000, **masks),
    "lime": attr.Lime(network, SkLearnRidge(alpha=1), closeness).attribute(x, n_samples=100_000, **masks),
}
outputs = {name: values.detach()[0].permute(1, 2, 0).numpy() for name, values in maps.items()}

saliency = attr.Saliency(network)
gradient = saliency.attribute(x, TARGET, abs=False)
for rescale in (False, True):
    settings = {"target": TARGET, "n_perturb_samples": 20_000, "normalize": rescale}
    outputs[f"infidelity_{rescale}"] = metrics.infidelity(network, perturb, x, 2 * gradient, **settings).item()
times_input = attr.InputXGradient(network)
outputs["sensitivity"] = [
    metrics.sensitivity_max(times_input.attribute, x, perturb_radius=0.2, target=TARGET).item() for _ in range(200)
]

plain = {"normalise": False, "disable_warnings": True}
batch = {"model": network, "x_batch": x.numpy(), "y_batch": np.array([TARGET]), "device": "cpu", "channel_first": True}
flat = {**batch, "a_batch": np.maximum(VALUES.sum(2), 0)[None, None], "s_batch": REGION[None, None].astype(float)}
outputs["sparseness"] = quantus.Sparseness(**plain)(**batch, a_batch=tensor(VALUES).numpy())[0]
outputs["pointing_game"] = quantus.PointingGame(**plain)(**flat)[0]
outputs["mass_inside"] = quantus.RelevanceMassAccuracy(**plain)(**flat)[0]
faithfulness = quantus.FaithfulnessCorrelation(nr_runs=10_000, subset_size=43, perturb_baseline=0.0, **plain)
outputs["faithfulness"] = faithfulness(**batch, a_batch=(x * gradient).numpy(), softmax=False)[0]

by_importance = np.argsort(-VALUES.sum(2).ravel())
imputed = np.stack([noisy_linear_imputation(x[0].numpy(), by_importance[:count], noise=0) for count in (36, 72, 108)])
outputs["road"] = network(torch.tensor(imputed)).softmax(1)[:, TARGET].detach().numpy()
np.savez_compressed(Path(__file__).with_name("baseline_outputs.npz"), **outputs)
