"""The peers of LRP, attention rollout and the metrics: Zennit, Captum, Quantus and plain PyTorch."""

import functools
from typing import Any

import jax
import numpy as np
import quantus
import torch
from captum import attr, metrics
from zennit import attribution, composites

_QUIET = {"normalise": False, "disable_warnings": True}


def lrp(model: Any, x: torch.Tensor, target: int) -> torch.Tensor:
    """Its batch norm is folded already. Its skip connections get no rule, which only saves it work."""
    with attribution.Gradient(model, composites.EpsilonPlusFlat()) as explain:
        return explain(x.clone(), lambda logits: logits * (torch.arange(logits.shape[1], device=x.device) == target))[1]


@torch.no_grad()
def rollout(model: Any, x: torch.Tensor) -> torch.Tensor:
    weights = []
    for block in model.blocks:
        block.attn.fused_attn = False
    hooks = [
        one.attn.attn_drop.register_forward_hook(lambda _, __, output: weights.append(output)) for one in model.blocks
    ]
    model(x)
    for block, hook in zip(model.blocks, hooks, strict=True):
        block.attn.fused_attn = True
        hook.remove()
    shares = torch.eye(weights[0].shape[-1], device=x.device, dtype=x.dtype)[0]
    for layer in reversed(weights):
        shares = (shares + shares @ layer[0].mean(0)) / 2
    return torch.nn.functional.interpolate(shares[1:].view(1, 1, 14, 14), x.shape[2:], mode="bilinear")


def _perturbed(inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    noise = 0.2 * torch.randn_like(inputs)
    return noise, inputs - noise


def _gradient(model: Any, target: int, inputs: Any) -> Any:
    """Captum's metric cannot take a map in channels-last memory."""
    return jax.tree.map(torch.Tensor.contiguous, attr.Saliency(model).attribute(inputs, target, abs=False))


def metric(name: str, model: Any, x: torch.Tensor, target: int, batch: int, **settings: Any) -> Any:
    """The metric with `x` itself as the explanation, and its upper half as the region."""
    if name == "infidelity":
        counts = {"n_perturb_samples": settings["samples"], "max_examples_per_batch": batch}
        return metrics.infidelity(model, _perturbed, x, x, target=target, normalize=True, **counts)
    if name == "sensitivity":
        return metrics.sensitivity_max(functools.partial(_gradient, model, target), x, max_examples_per_batch=batch)
    inputs = x.cpu().numpy()
    values = inputs.sum(1, keepdims=True)
    if name == "road":
        return _road(model, inputs[0], values, target, x)
    region = np.zeros_like(values)
    region[:, :, : len(values[0, 0]) // 2] = 1
    data = {"x_batch": inputs, "y_batch": np.array([target]), "a_batch": values, "s_batch": region}
    make = {
        "faithfulness_correlation": lambda: quantus.FaithfulnessCorrelation(nr_runs=settings["samples"], **_QUIET),
        "sparseness": lambda: quantus.Sparseness(**_QUIET),
        "pointing_game": lambda: quantus.PointingGame(**_QUIET),
        "mass_inside": lambda: quantus.RelevanceMassAccuracy(**_QUIET),
    }[name]
    data["a_batch"] = inputs if name == "sparseness" else values
    return make()(model=model, **data, device=x.device, channel_first=True)


@torch.no_grad()
def _road(model: Any, image: np.ndarray, values: np.ndarray, target: int, like: torch.Tensor) -> torch.Tensor:
    """Quantus's imputation for whole pixels at 10% to 90%. Its own ROAD class ranks single values."""
    order = np.argsort(-values.ravel())
    impute = quantus.functions.perturb_func.noisy_linear_imputation
    inputs = np.stack([impute(image, order[: len(order) * tenths // 10]) for tenths in range(1, 10)])
    return model(like.new_tensor(inputs)).softmax(1)[:, target]
