"""ResNet's first convolution (7x7, stride 2), which its three input channels make slow as it stands."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jtrace.graph.kernels.windows import Padding, window_count

_MOST_CHANNELS = 4
_MOST_LEAD = 4  # pixels of padding before the image: the convolution's 2 or 3, rounded up to whole blocks


def fits(shape: tuple[int, ...], kernel: tuple[int, ...], strides: tuple[int, ...], padding: Padding) -> bool:
    """Whether a convolution of (H, W) positions with an HWIO kernel is a stem: one that halves a picture."""
    if kernel[:2] != (7, 7) or kernel[2] > _MOST_CHANNELS or strides != (2, 2):
        return False
    return all(
        edges[0] in (2, 3) and window_count(length, 7, 2, edges) == (length + 1) // 2
        for length, edges in zip(shape, padding, strict=True)
    )


def over_blocks(x: jax.Array, kernel: jax.Array, padding: Padding, block: int) -> jax.Array:
    """The same convolution at stride 1 over blocks of 2x2 or 4x4 pixels, stacked as channels."""
    n, height, width, channels = x.shape
    x = jnp.pad(x, ((0, 0), (0, -height % block), (0, -width % block), (0, 0)))
    rows, columns = x.shape[1] // block, x.shape[2] // block
    x = x.reshape(n, rows, block, columns, block, channels).swapaxes(2, 3).reshape(n, rows, columns, -1)

    # Each block yields `phases` outputs along each axis, each from the kernel shifted by one stride.
    phases, span = block // 2, _MOST_LEAD + 2 * block
    starts = ([-before % block + 2 * phase for phase in range(phases)] for before, _ in padding)
    down, across = ([(start, span - start - 7) for start in along] for along in starts)
    wide = jnp.concatenate([jnp.pad(kernel, (a, b, (0, 0), (0, 0))) for a in down for b in across], -1)
    size = span // block
    wide = wide.reshape(size, block, size, block, channels, -1).swapaxes(1, 2).reshape(size, size, x.shape[-1], -1)
    leads = [math.ceil(before / block) for before, _ in padding]
    edges = [(lead, size - 1 - lead) for lead in leads]
    if block == 2:  # 12 channels are still too few, so a window's rows of blocks become channels too
        x = jnp.pad(x, ((0, 0), edges[0], (0, 0), (0, 0)))
        x = lax.optimization_barrier(jnp.concatenate([x[:, k : k + rows] for k in range(size)], -1))
        wide, edges[0] = wide.swapaxes(0, 1).reshape(1, size, x.shape[-1], -1), (0, 0)
    # HWOI here is HWIO in the gradient's convolution, the only layout that XLA's CPU loops run quickly.
    y = lax.conv_general_dilated(x, wide.swapaxes(2, 3), (1, 1), edges, None, None, ("NHWC", "HWOI", "NHWC"))
    y = y.reshape(n, rows, columns, phases, phases, -1).swapaxes(2, 3)
    return y.reshape(n, rows * phases, columns * phases, -1)[:, : (height + 1) // 2, : (width + 1) // 2]


def _direct(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    return lax.conv_general_dilated(x, kernel, (2, 2), padding, None, None, ("NHWC", "HWIO", "NHWC"))


@functools.partial(jax.jit, static_argnums=2)
def on_cpu(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    """On a CPU the direct form is the quicker one forwards, and the form over blocks backwards."""
    convolution = jax.custom_jvp(lambda x, kernel: _direct(x, kernel, padding))
    convolution.defjvps(
        lambda tangent, _, x, kernel: over_blocks(tangent, kernel, padding, 2),
        lambda tangent, _, x, kernel: _direct(x, tangent, padding),
    )
    return convolution(x, kernel)
