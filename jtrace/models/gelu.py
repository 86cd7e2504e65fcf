"""The exact GELU, in a form that XLA runs in one pass over memory. Its own error function takes several."""

import math

import jax
import jax.numpy as jnp

# Abramowitz and Stegun's formula 7.1.26 for the error function, which is within 1.5e-7.
_RATE = 0.3275911
_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _normal_law(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The standard normal distribution function and density, in float32."""
    x = x.astype(jnp.float32)
    t, bell = 1 / (1 + _RATE / math.sqrt(2) * jnp.abs(x)), jnp.exp(-0.5 * x * x)
    polynomial = jnp.zeros_like(t)
    for coefficient in _COEFFICIENTS:
        polynomial = (polynomial + coefficient) * t
    tail = 0.5 * polynomial * bell
    return jnp.where(x < 0, tail, 1 - tail), bell / math.sqrt(2 * math.pi)


@jax.custom_jvp
def gelu(x: jax.Array) -> jax.Array:
    return (x * _normal_law(x)[0]).astype(x.dtype)


@gelu.defjvp
def _gelu_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    # Without the barrier XLA would share steps with the value, and so store each of them.
    below, density = _normal_law(jax.lax.optimization_barrier(x))
    return gelu(x), tangent * (below + x * density).astype(x.dtype)
