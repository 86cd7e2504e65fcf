"""Arithmetic whose precision must not depend on the device, nor its result on chance."""

import jax
import jax.numpy as jnp

from jtrace.core import backend


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """A matrix product in full float32, which is not an accelerator's default."""
    return jnp.matmul(a, b, precision="highest")


def group_sums(values: jax.Array, ids: jax.Array, size: int) -> jax.Array:
    """The (size,) sums of (n,) values by their ids, of which -1 is no group. The same call gives the same bits."""
    if backend.on_cpu() or not jnp.issubdtype(values.dtype, jnp.floating):
        return jax.ops.segment_sum(values, ids, size)
    # A GPU would add colliding values in whatever order its threads arrive. So they are sorted into runs, and each
    # value takes in the one 1, 2, 4, ... places before it, until a run's last value holds its sum.
    order = jnp.argsort(ids)
    ids, place = ids[order], jnp.arange(len(ids), dtype=jnp.int32)

    def double(sums: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        in_same_run = (place >= shift) & (jnp.roll(ids, shift) == ids)
        return sums + jnp.where(in_same_run, jnp.roll(sums, shift), 0), None

    shifts = 1 << jnp.arange(len(ids).bit_length(), dtype=jnp.int32)
    sums, _ = jax.lax.scan(double, values[order], shifts)
    ends_run = (ids >= 0) & ((place == len(ids) - 1) | (jnp.roll(ids, -1) != ids))
    slots = jnp.where(ends_run, ids, size + place)
    return jnp.zeros(size, values.dtype).at[slots].set(sums, mode="drop", unique_indices=True)
