"""The `target` argument as an index."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jtrace.core.binding import compiled, is_traced
from jtrace.graph.program import Model
from jtrace.graph.tracing import attribute
from jtrace.scoring.labels import ClassIndex

Target = ArrayLike | str | None

_SINGLE_OUTPUT_ADVICE = (
    " Leave the target out to explain that one output, which is class 1 of a binary classifier. For its class 0, "
    "negate the logit."
)


def without_name(model: Model, target: Target) -> Target:
    """The index of a class that is given by name. Any other target stays as it is."""
    if not isinstance(target, str):
        return target
    labels = attribute(model, "labels")
    if labels is None:
        raise ValueError(f"target is the name {target!r}, but the model has no labels. Pass a class index.")
    return ClassIndex.of(labels, attribute(model, "synsets"), len(labels)).find(target)


@compiled
def predicted_class(logits: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(logits).any(), -1, logits.argmax()).astype(jnp.int32)


@jax.jit
def _on_device(index: jax.Array) -> jax.Array:
    """Several times quicker than `device_put`, which shows with a small model."""
    return index.astype(jnp.int32)


def given_class(target: Target, classes: int) -> jax.Array:
    index: Any = target if is_traced(target) else np.asarray(target)
    if index.ndim or not jnp.issubdtype(index.dtype, jnp.integer):
        raise ValueError(
            f"target must be one class index, got {index.dtype} of shape {index.shape}. Use jax.vmap for "
            "several targets."
        )
    if not is_traced(index) and not 0 <= index < classes:
        advice = _SINGLE_OUTPUT_ADVICE if classes == 1 else ""
        raise ValueError(f"target {index} is out of range: the model's classes are 0 to {classes - 1}.{advice}")
    return _on_device(index)
