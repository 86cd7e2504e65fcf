"""Sliding windows as slices, and the pooling and the convolution that are made of them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Pair = tuple[int, int]
Padding = tuple[Pair, ...]
"""For each axis, the padding before and after."""


def window_count(length: int, size: int, stride: int, padding: Pair) -> int:
    return (length + sum(padding) - size) // stride + 1


def offsets(
    x: jax.Array, axis: int, size: int, stride: int, before: int, windows: int, fill: float = 0
) -> list[jax.Array]:
    """For each offset in a window, its entry in every window along an axis. No padded copy of `x` is made."""

    def part(x: jax.Array, start: int, length: int) -> jax.Array:
        edges = [(0, 0, 0)] * x.ndim
        edges[axis] = (-start, start + length - x.shape[axis], 0)
        return lax.pad(x, jnp.asarray(fill, x.dtype), edges)

    x = part(x, 0, math.ceil(x.shape[axis] / stride) * stride)
    # Indexing in place of `unstack` would go back as a sum of padded copies.
    phases = jnp.unstack(x.reshape(*x.shape[:axis], -1, stride, *x.shape[axis + 1 :]), axis=axis + 1)
    return [part(phases[k % stride], k // stride, windows) for k in range(-before, size - before)]


def _slide(x: jax.Array, axis: int, size: int, stride: int, padding: Pair, fill: float = 0) -> list[jax.Array]:
    return offsets(x, axis, size, stride, padding[0], window_count(x.shape[axis], size, stride, padding), fill)


@functools.partial(jax.jit, static_argnums=(2, 3))
def convolve(x: jax.Array, kernel: jax.Array, strides: Pair, padding: Padding) -> jax.Array:
    """A convolution of (n, H, W, C) with an HWIO kernel as one matrix product."""
    down, across = zip(kernel.shape[:2], strides, padding, strict=True)
    if not down == across == (1, 1, (0, 0)):
        rows = _slide(lax.optimization_barrier(x), 1, *down)
        x = jnp.concatenate([part for row in rows for part in _slide(row, 2, *across)], -1)
    product = x.reshape(-1, x.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return product.reshape(*x.shape[:3], -1)


def convolve_patches(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The same for windows that tile the input, which only need rearranging."""
    (n, height, width, _), (tall, wide, _, outputs) = x.shape, kernel.shape
    rows, columns = height // tall, width // wide
    patches = x[:, : rows * tall, : columns * wide].reshape(n, rows, tall, columns, -1).swapaxes(2, 3)
    return (patches.reshape(n * rows * columns, -1) @ kernel.reshape(-1, outputs)).reshape(n, rows, columns, outputs)


def with_mirrored_derivative(form: Callable[..., jax.Array], sizes: tuple[int, ...], padding: Padding) -> Any:
    """A convolution at stride 1 whose gradient runs in the same form.

    `form(x, kernel, padding, backwards)` is the convolution, or `backwards` the same one mirrored, with its channels
    swapped. JAX's own transpose of such a form would add up overlapping parts, which takes far longer.
    """
    rest = tuple((size - 1 - before, size - 1 - after) for size, (before, after) in zip(sizes, padding, strict=True))

    def along_input(tangent: jax.Array, y: jax.Array, x: jax.Array, kernel: jax.Array) -> jax.Array:
        # Reverse mode transposes this again.
        return jax.linear_transpose(lambda y: form(y, kernel, rest, True), y)(tangent)[0]

    convolution = jax.custom_jvp(lambda x, kernel: form(x, kernel, padding, False))
    convolution.defjvps(along_input, lambda tangent, y, x, kernel: form(x, tangent, padding, False))
    return convolution


def _larger(best: jax.Array, new: jax.Array) -> jax.Array:
    """The maximum, with the whole gradient of a tie going to the first, as in XLA and PyTorch."""
    return jnp.where((new > best) | (new != new), new, best)


@functools.partial(jax.jit, static_argnames=("takes_max", "sizes", "strides", "padding"))
def pool(
    x: jax.Array, takes_max: bool, sizes: tuple[int, ...], strides: tuple[int, ...], padding: Padding
) -> jax.Array:
    """The maximum or the sum of each window, one axis at a time."""
    combine, fill = (_larger, -np.inf) if takes_max else (operator.add, 0)
    for axis in reversed(range(x.ndim)):
        window = sizes[axis], strides[axis], padding[axis]
        if window != (1, 1, (0, 0)):
            x = lax.optimization_barrier(functools.reduce(combine, _slide(x, axis, *window, fill)))
    return x
