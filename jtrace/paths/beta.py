"""Quantiles of the Beta distribution from a table, at the cost of one uniform draw and two look-ups.

JAX has no inverse of the Beta CDF, and its Beta and Dirichlet samplers loop until they accept, which takes
longer than a network's gradient. Here both the level and the quantile are in log-odds. One is then close to
linear in the other, in the tails too, for parameters from 1e-6 to 1e8.
"""

import jax
import jax.numpy as jnp

from jtrace.core import backend

_NODES = 1024
_GRID = 512
_LEVEL_LIMIT = 16.0  # the log-odds of the most extreme float32 uniform draw
_SATURATED = 25.0  # log-odds past which the density's tails are exactly exponential in float32


def _interpolate(wanted: jax.Array, known: jax.Array, values: jax.Array) -> jax.Array:
    """`jnp.interp`, whose search would be a loop of small kernels on an accelerator."""
    after = jnp.searchsorted(known, wanted, "right", method="scan" if backend.on_cpu() else "compare_all")
    after = jnp.clip(after, 1, len(known) - 1)
    share = (wanted - known[after - 1]) / jnp.maximum(known[after] - known[after - 1], 1e-12)
    return values[after - 1] + jnp.clip(share, 0, 1) * (values[after] - values[after - 1])


def _lower_table(a: jax.Array, b: jax.Array) -> jax.Array:
    """`table` for a <= b, where this form of the density does not cancel."""
    mode, mean = jnp.log(a / b), a / (a + b)
    width = 7 * jnp.sqrt(1 / a + 1 / b)
    low = -jnp.minimum(width + 20 / a, jnp.maximum(_SATURATED + mode, 10))
    high = jnp.minimum(width + 20 / b, _SATURATED - mode)
    offset = low + (high - low) * jnp.linspace(0, 1, _GRID, dtype=jnp.float32)
    density = jnp.exp(a * offset - (a + b) * jnp.log1p(mean * jnp.expm1(offset)))

    ends = mode + jnp.stack([low, high])
    left_rate, right_rate = jnp.abs(a * jax.nn.sigmoid(-ends) - b * jax.nn.sigmoid(ends))
    cells = (density[1:] + density[:-1]) / 2 * (high - low) / (_GRID - 1)
    below = jnp.cumsum(jnp.append(density[0] / left_rate, cells))
    above = jax.lax.cumsum(jnp.append(cells, density[-1] / right_rate), reverse=True)
    known = jnp.log(below + 1e-30) - jnp.log(above + 1e-30)

    level = jnp.linspace(-_LEVEL_LIMIT, _LEVEL_LIMIT, _NODES, dtype=jnp.float32)
    left_tail = jnp.minimum(jax.nn.log_sigmoid(level) - jax.nn.log_sigmoid(known[0]), 0) / left_rate
    right_tail = jnp.minimum(jax.nn.log_sigmoid(-level) - jax.nn.log_sigmoid(-known[-1]), 0) / right_rate
    return mode + _interpolate(level, known, offset) + left_tail - right_tail


def table(a: jax.Array, b: jax.Array) -> jax.Array:
    """The log-odds of Beta(a, b)'s quantiles at evenly spaced log-odds levels. a or b may be 0."""
    larger = jnp.maximum(jnp.maximum(a, b), 1e-12)
    lower = _lower_table(jnp.maximum(jnp.minimum(a, b), 1e-8 * larger), larger)
    odds = jnp.where(a <= 0, -1e4, jnp.where(b <= 0, 1e4, jnp.where(a <= b, lower, -lower[::-1])))
    # Fused into the look-ups, the table would be computed again for each of them.
    return jax.lax.optimization_barrier(odds)


def quantiles(tables: jax.Array, levels: jax.Array) -> jax.Array:
    """For a stack of n tables, each one's quantiles at its row of (n, m) levels between 0 and 1."""
    odds = jnp.clip(jnp.log(levels / (1 - levels)), -_LEVEL_LIMIT, _LEVEL_LIMIT)
    place = jax.lax.optimization_barrier((odds + _LEVEL_LIMIT) * ((_NODES - 1) / (2 * _LEVEL_LIMIT)))
    node = jnp.minimum(place.astype(jnp.int32), _NODES - 2)
    # One long table: a look-up for each row would be transposed under vmap, and then not vectorise.
    entry = node + _NODES * jnp.arange(len(tables), dtype=jnp.int32)[:, None]
    start, stop = (jnp.take(tables.ravel(), entry + k, mode="clip") for k in (0, 1))
    return jax.nn.sigmoid(jax.lax.optimization_barrier(start + (place - node.astype(jnp.float32)) * (stop - start)))
