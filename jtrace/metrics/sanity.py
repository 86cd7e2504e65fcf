"""The model randomisation test of Adebayo et al. (2018)."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtrace.core import checks
from jtrace.core.binding import bind, compiled, is_traced
from jtrace.core.manual import documented
from jtrace.core.progress import progress_bar
from jtrace.core.pytrees import flat
from jtrace.graph.insides.opening import refuse_foreign
from jtrace.graph.insides.weights import constant_names, weight_matrices
from jtrace.graph.precision import uses_half_precision, widen
from jtrace.graph.program import Model, Program, Snapshot
from jtrace.graph.tracing import trace_model, unwrapped
from jtrace.inputs.example import Example, as_example, is_tree, removable
from jtrace.inputs.tokens import Tokens
from jtrace.metrics.ranking import values_of
from jtrace.results import SanityCheck
from jtrace.scoring.classifier import is_classifier
from jtrace.scoring.scorer import make_scorer
from jtrace.scoring.targets import Target, without_name

_SSIM_WINDOW = 7


@compiled
def _redrawn(weights: list[jax.Array], key: jax.Array) -> list[jax.Array]:
    """Gaussian weights of the same size as the trained ones, so that batch norm's statistics stay in range."""
    return [
        (
            jax.random.normal(jax.random.fold_in(key, place), w.shape)
            * jnp.sqrt(jnp.mean(jnp.square(w.astype(jnp.float32))))
        ).astype(w.dtype)
        for place, w in enumerate(weights)
    ]


def _with_weights(model: Model, program: Program, changes: dict[int, jax.Array]) -> Model:
    """A copy of the model with some of its program's constants replaced.

    It has the model's own type where that holds those arrays as a pytree. Otherwise the program stands in for it.
    """
    constants = [changes.get(number, array) for number, array in enumerate(program.constants)]
    bound = bind(model)
    if max(changes) >= len(bound.arrays) or unwrapped(model) is not model or isinstance(model, Program):
        return dataclasses.replace(program, constants=constants, derived=None)
    changed = dataclasses.replace(bound, arrays=constants[: len(bound.arrays)])
    function, args, kwargs = changed.parts()
    return changed if args or kwargs else function


def _in_float32(model: Model, x: Example) -> Model:
    """Random weights can take a network's values far past what half precision holds."""
    return Snapshot(bind(model), widen(trace_model(model, x)))


def _without_channels(values: np.ndarray, x: jax.Array) -> np.ndarray:
    return values.sum(-1) if values.ndim == x.ndim > 1 else values


def _compared(values: Any, x: Example) -> np.ndarray:
    """One array of a map's values. Padding would make any two maps of a text look alike."""
    if isinstance(x, Tokens):
        return values[np.asarray(x.words) >= 0]
    return flat(values) if is_tree(values) else values


def _similarity(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    from scipy.stats import spearmanr
    from skimage.metrics import structural_similarity

    rank = spearmanr(a.ravel(), b.ravel()).statistic if np.ptp(a) and np.ptp(b) else 0.0
    a, b = (np.squeeze(values / (np.abs(values).max() or 1)).astype(np.float64) for values in (a, b))
    shortest = min(a.shape, default=1)
    if shortest < 3:
        return rank, np.nan
    window = min(_SSIM_WINDOW, shortest - 1 + shortest % 2)
    span = max(a.max(), b.max(), 1) - min(a.min(), b.min(), 0)
    return rank, structural_similarity(a, b, win_size=window, data_range=span)


@documented
def sanity_check(
    method: Callable[..., Any],
    model: Model,
    x: Example,
    target: Target = None,
    *,
    mode: str = "cascading",
    layers: Sequence[str] | None = None,
    key: jax.Array | None = None,
    progress: bool = False,
) -> SanityCheck:
    """Explains `x` again as the model's layers get random weights. A sound method's map should change.

    A layer is a convolution's or dense layer's weight matrix; biases and batch norm stay. The model itself is
    not changed, and the method compiles once. A half-precision model runs in float32. This call runs
    on the host, outside `jit`.

    Args:
        method: `method(model, x, target, key=key)`, such as `jtrace.spi` or a `functools.partial` of it.
        target: The class; None is the intact model's prediction.
        mode: "cascading" keeps every layer so far random, from the output down; "independent" only one.
        layers: Names or prefixes such as "layer4", each randomised as one step. The default is every layer.
        key: For the weights and the method; by default a fixed one. The method gets the same key each time.
        progress: Shows a progress bar.

    Returns:
        A `SanityCheck`: the `maps` (layers, H, W), with their `spearman` and `ssim` (layers,).

    Example:
        >>> jtrace.sanity_check(jtrace.gradient, model, x).layers
        ('head', 'second', 'first')
    """
    x, cascading = as_example(x), checks.choice("mode", mode, ["cascading", "independent"]) == "cascading"
    program = trace_model(model, x)
    if is_traced(program, x, target, key):
        raise ValueError("sanity_check runs on the host: call it outside jit and vmap.")
    weights_key, method_key = jax.random.split(jax.random.key(0) if key is None else key)
    refuse_foreign(program.graph, "sanity_check redraws the weights")
    if is_classifier(program):
        target = make_scorer(program, x, without_name(model, target), "logit").target
    program = dataclasses.replace(program, names=constant_names(model, program))
    weights = weight_matrices(program.graph, program.names)
    if not weights:
        raise ValueError("sanity_check found no weight matrices in the model.")
    steps = {
        layer: [index for name, index in weights.items() if name == layer or (layers and name.startswith(f"{layer}."))]
        for layer in ([layers] if isinstance(layers, str) else layers or weights)
    }
    if unknown := [layer for layer, indices in steps.items() if not indices]:
        raise ValueError(f"The model has no layer {unknown[0]!r}. Its layers are: {', '.join(weights)}.")
    arrays, places = program.constants, weights.values()
    redrawn = dict(zip(places, _redrawn([arrays[index] for index in places], weights_key), strict=True))

    explain, is_half = functools.partial(method, key=method_key), uses_half_precision(program)
    maps, changes = [], dict[int, jax.Array]()
    with progress_bar(progress, "Layers", len(steps) + 1) as tick:
        for indices in ([], *steps.values()):
            changes = (changes if cascading else {}) | {index: redrawn[index] for index in indices}
            changed = _with_weights(model, program, changes) if changes else model
            result = explain(_in_float32(changed, x) if is_half else changed, x, target)
            maps.append(jax.tree.map(_without_channels, values_of(result, x), removable(x)))
            tick(1)
    spearman, ssim = jnp.array(
        [_similarity(_compared(maps[0], x), _compared(other, x)) for other in maps[1:]], jnp.float32
    ).T
    output = getattr(result, "output", None)
    original, later = jax.tree.map(jnp.asarray, maps[0]), jax.tree.map(lambda *parts: jnp.stack(parts), *maps[1:])
    return SanityCheck(
        original, later, spearman, ssim, jnp.asarray(-1 if target is None else target), tuple(steps), mode, output
    )
