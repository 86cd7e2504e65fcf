"""The table of a network's early activations under every mask of a grid. `graph/cuts.py` says why it is small."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtrace.core import batching
from jtrace.core.pytrees import pytree, static
from jtrace.graph import walker
from jtrace.graph.cuts import Cut, Sight
from jtrace.graph.nodes import Value


def _outer(function: np.ufunc, vectors: list[np.ndarray]) -> np.ndarray:
    return functools.reduce(function.outer, vectors)


def _locate(sight: Sight, keep: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For (n, *patches) masks: each activation's row, (n, *positions), and how many kept patches it sees.

    An activation has a run of rows, and the patches that it sees are the bits of its place in that run.
    """
    states, seen = sight.states(), list(map(np.array, sight.seen))
    row = jnp.int32(states.cumsum().reshape(states.shape) - states)[None]
    kept = jnp.int32(0)
    for offset in np.ndindex(sight.period):
        patch, place = keep, np.zeros((), np.int32)
        for axis, step in enumerate(offset):
            patch = jnp.take(patch, np.add(sight.first[axis], step), 1 + axis, mode="clip")
            place = np.multiply.outer(place, seen[axis]) + step
        in_sight = _outer(np.logical_and, [step < count for step, count in zip(offset, seen, strict=True)])
        bit = (patch & in_sight[None]).astype(jnp.int32)
        row += bit << place.astype(np.int32)[None]
        kept += bit
    return row, kept


def _channel_shape(value: Value, sight: Sight) -> list[int]:
    return [size for axis, size in enumerate(value.shape) if axis not in sight.axes]


def _batch_axes(sight: Sight) -> tuple[list[int], range]:
    """Where a batch of such values has its positions, and where the table's look-ups have them."""
    return [1 + axis for axis in sight.axes], range(1, 1 + len(sight.axes))


@pytree
class Table:
    """For each value that crosses the cut, its (rows, channels)."""

    rows: list[jax.Array]
    cut: Cut = static()

    def outputs(self, constants: list[Any], keep: jax.Array) -> list[jax.Array]:
        """The graph's outputs for (n, patches) boolean masks."""
        keep, crossing = keep.reshape(-1, *self.cut.patches), []
        for rows, sight, value in zip(self.rows, self.cut.sights, self.cut.late.inputs, strict=True):
            found = rows.at[_locate(sight, keep)[0]].get(mode="clip")
            own_axes, table_axes = _batch_axes(sight)
            found = found.reshape(*found.shape[:-1], *_channel_shape(value, sight))
            crossing.append(jnp.moveaxis(found, table_axes, own_axes))
        # The barrier keeps XLA from repeating the look-up for each reader.
        return walker.run_batch(self.cut.late, jax.lax.optimization_barrier(crossing), constants)


def _write(sight: Sight, rows: jax.Array, values: jax.Array, keep: jax.Array, kept_in_period: jax.Array) -> jax.Array:
    row, kept = _locate(sight, keep)
    # Patterns that differ only out of an activation's sight agree up to rounding. The one that keeps nothing out of
    # sight writes, so that the table does not depend on the order of writes.
    row = jnp.where(kept == kept_in_period, row, len(rows))
    return rows.at[row].set(jnp.moveaxis(values, *_batch_axes(sight)).reshape(*row.shape, -1), mode="drop")


def fill(cut: Cut, constants: list[Any], inputs_of: Callable[[jax.Array], jax.Array], batch: int) -> Table:
    """Runs the early layers on each periodic mask. `inputs_of` turns (n, patches) masks into the model's inputs."""
    chunks, size = batching.even_chunks(cut.patterns, batch)
    bit_of_patch = np.ravel_multi_index(tuple(np.indices(cut.patches)), cut.period, mode="wrap").astype(np.int32)

    def add_chunk(table: list[jax.Array], chunk: jax.Array) -> tuple[list[jax.Array], None]:
        pattern = (chunk * size + jnp.arange(size, dtype=jnp.int32)).reshape(size, *[1] * len(cut.patches))
        keep = (pattern >> bit_of_patch[None]) % 2 == 1
        values = walker.run_batch(cut.early, [inputs_of(keep.reshape(size, -1))], constants)
        kept = jax.lax.population_count(pattern)
        return [_write(*parts, keep, kept) for parts in zip(cut.sights, table, values, strict=True)], None

    empty = [
        jnp.zeros((sight.states().sum(), math.prod(_channel_shape(value, sight))), value.dtype)
        for sight, value in zip(cut.sights, cut.early.outputs, strict=True)
    ]
    # Without the checkpoint, `grad` would keep every pattern's activations.
    steps = jnp.arange(chunks, dtype=jnp.int32)
    return Table(jax.lax.scan(jax.checkpoint(add_chunk, prevent_cse=False), empty, steps)[0], cut)
