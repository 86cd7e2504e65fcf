"""Depthwise and grouped convolutions at stride 1, which XLA's CPU routine runs one small group at a time."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtrace.graph.kernels import winograd
from jtrace.graph.kernels.windows import Padding, with_mirrored_derivative

MERGED_CHANNELS = 32
"""Small groups are merged into ones of this many channels, the fewest for which Winograd's tiles pay."""


def _shifted_sum(x: jax.Array, kernel: jax.Array, padding: Padding, backwards: bool) -> jax.Array:
    kernel = kernel[::-1, ::-1] if backwards else kernel
    x = lax.optimization_barrier(jnp.pad(x, ((0, 0), *padding, (0, 0))))
    height, width = (x.shape[1 + axis] - kernel.shape[axis] + 1 for axis in range(2))
    terms = (
        x[:, row : row + height, column : column + width] * kernel[row, column][None, None]
        for row, column in np.ndindex(kernel.shape[:2])
    )
    return lax.optimization_barrier(functools.reduce(operator.add, terms))


@functools.partial(jax.jit, static_argnums=2)
def depthwise(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    """Each channel of (n, H, W, C) under its own part of an (h, w, 1, C) kernel, as a sum of shifted copies."""
    return with_mirrored_derivative(_shifted_sum, kernel.shape[:2], padding)(x, kernel)


def merged_kernels(kernel: jax.Array) -> jax.Array:
    """A grouped 3x3 kernel with as many outputs as inputs, as Winograd's kernel for each merged group."""
    inputs = kernel.shape[2]
    width = max(inputs, MERGED_CHANNELS)
    kernels = jnp.moveaxis(kernel.reshape(3, 3, inputs, -1, width), 3, 0)
    group = np.arange(width) // inputs
    same_group = (group[:, None] == group[None])[None, None, None]
    return jax.vmap(winograd.transform_kernel)(jnp.where(same_group, jnp.tile(kernels, (width // inputs, 1)), 0))


def convolve(x: jax.Array, kernels: jax.Array, padding: Padding) -> jax.Array:
    """The convolution of (n, H, W, C) with what `merged_kernels` gives."""
    groups = x.reshape(*x.shape[:3], len(kernels), -1)
    y = jax.vmap(functools.partial(winograd.convolve, padding=padding), (3, 0), 3)(groups, kernels)
    return y.reshape(*y.shape[:3], -1)
