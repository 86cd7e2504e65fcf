"""Giving a place in a model a name."""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from jtrace.graph.nodes import Node

Tap = Callable[..., jax.Array]
Activation = Callable[[jax.Array], jax.Array]
_MARK = "jtrace:"


def no_tap(name: str, value: jax.Array, activation: Activation | None = None, bias: Any = None) -> jax.Array:
    """Applies `activation` and names the result, so that `grad_cam(layer=name)` finds it.

    Call it directly, or make it the default of a model's `tap` argument:

        x = tap("conv1", self.conv1(x), jax.nn.relu)

    Args:
        name: The place's name. Dots separate its levels, as in "layer1.0".
        value: The layer's output before its activation, (n, ..., channels).
        activation: The function to apply to it, if any.
        bias: Not used, since `full_grad` finds the biases itself.

    Returns:
        The activated value.

    Example:
        >>> jtrace.no_tap("hidden", jnp.array([[-1.0, 2.0]]), jax.nn.relu).tolist()
        [[0.0, 2.0]]
    """
    return checkpoint_name(value if activation is None else activation(value), f"{_MARK}{name}")


def tapped_name(node: Node) -> str | None:
    """The name that `no_tap` gave to a node's result."""
    is_tap = node.op.name == "name" and node.op.params["name"].startswith(_MARK)
    return node.op.params["name"].removeprefix(_MARK) if is_tap else None
