"""The peers in PyTorch: the two papers' algorithms, written from their descriptions, and RISE's loops.

"Plain" is what a careful user would write: float32, no gradients for the weights, and whole batches.
"Tuned" adds channels-last memory, folded batch norm, the quickest batch size, jtrace's precision, and where no
library hooks into it, `torch.compile` on a GPU.
"""

import copy
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import jax
import numpy as np
import timm
import torch
from scipy.ndimage import gaussian_filter
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from jtrace.models.architectures import default_repository

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if jax.default_backend() != {"cuda": "gpu", "cpu": "cpu"}[DEVICE]:
    raise SystemExit(f"JAX runs on the {jax.default_backend()} and PyTorch on {DEVICE}, so their times do not compare.")
_ALPHA, _STEPS = 10.0, 30  # the SPI paper's
_BATCH_SIZES = [2**power for power in (range(1, 10) if DEVICE == "cpu" else range(5, 10))]
_LONGEST_BATCH = 2  # seconds, by which a batch has long paid for its call
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")


def network(name: str, pretrained: bool = True) -> nn.Module:
    if name == "mlp":
        model = nn.Sequential(nn.Flatten(), nn.Linear(32 * 32 * 3, 256), nn.ReLU(), nn.Linear(256, 10))
    elif Path(name).is_dir():
        model = timm.create_model(f"local-dir:{name}", pretrained=pretrained)
    else:
        model = timm.create_model(
            name if "." in name else default_repository(name).removeprefix("timm/"), pretrained=pretrained
        )
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False  # Captum's hooks need that
    return model.eval().requires_grad_(False).to(DEVICE)


def folded(model: nn.Module, x: torch.Tensor, dtype: str) -> nn.Module:
    """A copy in channels-last memory, with each batch norm folded into its convolution. Hooks still work on it."""
    model, outputs, pairs = copy.deepcopy(model), {}, []

    def note(name: str, module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            outputs[output] = name
        elif inputs[0] in outputs:
            pairs.append((outputs[inputs[0]], name))

    layers = [(name, one) for name, one in model.named_modules() if isinstance(one, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [module.register_forward_hook(functools.partial(note, name)) for name, module in layers]
    model(x.float())
    for hook in hooks:
        hook.remove()
    for conv, norm in pairs:
        model.set_submodule(conv, fuse_conv_bn_eval(model.get_submodule(conv), model.get_submodule(norm)))
        model.set_submodule(norm, getattr(model.get_submodule(norm), "act", nn.Identity()))
    return model.eval().requires_grad_(False).to(dtype=getattr(torch, dtype), memory_format=torch.channels_last)


def tuned(model: nn.Module, x: torch.Tensor, dtype: str) -> Callable[[torch.Tensor], torch.Tensor]:
    fused = folded(model, x, dtype)
    compiled = torch.compile(fused) if DEVICE == "cuda" else fused

    def run(batch: torch.Tensor) -> torch.Tensor:
        batch = batch.to(dtype=getattr(torch, dtype), memory_format=torch.channels_last)
        torch._dynamo.maybe_mark_dynamic(batch, 0)  # one program for all batch sizes, fitted to this image size
        return compiled(batch).float()

    return run


def best_batch(model: Any, x: torch.Tensor, gradients: bool) -> int:
    """The batch size with the highest warm rate. Larger ones are tried until two in a row are no quicker."""
    each: dict[int, float] = {}
    for rows in _BATCH_SIZES:
        each[rows] = common.first_and_warm(functools.partial(bare, model, x, rows, gradients), 0.2)[1] / rows
        best = min(each, key=each.__getitem__)
        if rows >= 4 * best or rows * each[rows] > _LONGEST_BATCH:
            break
    return best


def tensor(x: Any, dtype: str = "float32") -> torch.Tensor:
    """An (H, W, C) input as a batch of one."""
    return torch.tensor(np.asarray(x)).permute(2, 0, 1)[None].contiguous().to(DEVICE, getattr(torch, dtype))


def array(values: torch.Tensor) -> np.ndarray:
    return values.detach()[0].permute(1, 2, 0).cpu().numpy()


def patch_ids(x: torch.Tensor, grid: int) -> torch.Tensor:
    rows, columns = (torch.arange(side, device=DEVICE) * grid // side for side in x.shape[2:])
    return rows[:, None] * grid + columns


@torch.no_grad()
def anneal(
    model: Any, x: torch.Tensor, target: int, iterations: int, batch: int, grid: int = 7, changed_only: bool = False
) -> tuple[float, int]:
    """Algorithm 1's score and evaluations. `changed_only` scores just the prefixes that a swap changes."""
    random, t, patches, asked = np.random.default_rng(0), grid**2, patch_ids(x, grid), []

    def gains(order: np.ndarray, first: int, last: int) -> np.ndarray:
        rank = torch.as_tensor(np.argsort(order), device=DEVICE)[patches]
        deleted = rank < torch.arange(first + 1, last + 1, device=DEVICE)[:, None, None, None]
        asked.append(2 * int(last - first))
        logits = torch.cat([model(x * part) for part in torch.cat([~deleted, deleted]).split(batch)])
        without, only = logits.softmax(1)[:, target].chunk(2)
        return (without - only).cpu().numpy()

    order, temperature = random.permutation(t), 0.1
    current = gains(order, 0, t)
    for _ in range(iterations):
        i, j = sorted(random.choice(t, 2, replace=False))
        other, proposed = order.copy(), current.copy()
        other[[i, j]] = order[[j, i]]
        first, last = (i, j) if changed_only else (0, t)
        proposed[first:last] = gains(other, first, last)
        if random.random() < math.exp(min((proposed.sum() - current.sum()) / temperature, 0)):
            order, current = other, proposed
        temperature *= 0.999
    return float((current.sum() - current[-1]) / t), sum(asked)


def _gradients(model: Any, points: torch.Tensor, target: int) -> torch.Tensor:
    points = points.detach().requires_grad_()
    return torch.autograd.grad(model(points)[:, target].sum(), points)[0]


def listed_spi(model: Any, x: torch.Tensor, target: int, paths: int) -> torch.Tensor:
    """The appendix's SPI: 10 sticks for each step and value, and one gradient at a time."""
    alpha, total = torch.tensor(_ALPHA, device=DEVICE), torch.zeros_like(x)
    times = torch.linspace(0, 1, _STEPS, device=DEVICE)
    for _ in range(paths):
        shares = torch.distributions.Beta(torch.ones_like(alpha), alpha).sample((10 * _STEPS, *x.shape[1:]))
        sticks = shares * torch.cat([torch.ones_like(x), (1 - shares[:-1]).cumprod(0)])
        places = torch.rand_like(sticks)
        points = torch.cat([0 * x, *((sticks * (places < time)).sum(0) * x for time in times), x])
        gradients = torch.cat([_gradients(model, point[None], target) for point in points])
        total += torch.trapezoid(gradients, points, dim=0)
    return total / paths


def tuned_spi(model: Any, x: torch.Tensor, target: int, paths: int, batch: int) -> torch.Tensor:
    """The same with Dirichlet increments in place of sticks, and as many paths at once as fill a batch."""
    rise = torch.distributions.Gamma(torch.tensor(_ALPHA / (_STEPS - 1), device=DEVICE), 1)
    total = torch.zeros_like(x)
    for group in torch.arange(paths).split(max(batch // _STEPS, 1)):
        rises = rise.sample((_STEPS - 1, len(group), *x.shape[1:]))
        points = torch.cat([0 * rises[:1], rises.cumsum(0) / rises.sum(0) * x])
        gradients = torch.cat([_gradients(model, part, target) for part in points.flatten(0, 1).split(batch)])
        total += torch.trapezoid(gradients.view_as(points), points, dim=0).sum(0)
    return total / paths


@torch.no_grad()
def game(
    model: Any, x: torch.Tensor, values: torch.Tensor, target: int, steps: int, batch: int, insert: bool
) -> torch.Tensor:
    """RISE's deletion or insertion game, with its steps batched."""
    rank = values.flatten().argsort(descending=True).argsort().view(values.shape)
    start, end = x, torch.zeros_like(x)
    if insert:
        kernel = torch.tensor(gaussian_filter(np.pad([[1.0]], 5), 5), dtype=x.dtype, device=DEVICE)
        start, end = nn.functional.conv2d(x, kernel.expand(3, 1, 11, 11), padding=5, groups=3), x
    counts = torch.linspace(0, rank.numel(), steps + 1, device=DEVICE)[:, None, None, None]
    scores = [model(torch.where(rank < part, end, start)).softmax(1)[:, target] for part in counts.split(batch)]
    return torch.trapezoid(torch.cat(scores), dx=1 / steps)


@torch.no_grad()
def rise(model: Any, x: torch.Tensor, target: int, samples: int, batch: int) -> torch.Tensor:
    (height, width), total = x.shape[2:], torch.zeros_like(x[0, 0])
    cell = math.ceil(height / 7)
    for part in (torch.rand(samples, 1, 7, 7, device=DEVICE) < 0.5).to(x.dtype).split(batch):
        top, left = np.random.default_rng().integers(cell, size=2)
        masks = nn.functional.interpolate(part, 8 * cell, mode="bilinear")[..., top : top + height, left : left + width]
        total += (model(x * masks)[:, target, None, None] * masks[:, 0]).sum(0)
    return total / samples / 0.5


def bare(model: Any, x: torch.Tensor, rows: int, gradients: bool) -> Any:
    """One batch through the module."""
    batch = x.expand(rows, -1, -1, -1).contiguous(memory_format=torch.channels_last)
    with torch.set_grad_enabled(gradients):
        return finish(_gradients(model, batch, 1) if gradients else model(batch))


def finish(result: Any) -> Any:
    """Waits for the GPU."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result
