"""ROAD's linear imputation: each removed pixel is the weighted mean of its eight neighbours.

That is one sparse linear system. Conjugate gradients solve it in about a dozen steps, whatever the size of the holes,
since each step also corrects on ever coarser grids. Arrays are (channels, H, W) here, so that rows vectorise.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

_SIDE_WEIGHT, _CORNER_WEIGHT = 1 / 6, 1 / 12
_EDGE_WEIGHT = _SIDE_WEIGHT + 2 * _CORNER_WEIGHT  # with which four neighbours alone act like those eight
_DAMPING = 0.8
_TOLERANCE, _MOST_STEPS = 1e-4, 50


def _shifted(u: jax.Array, down: int, across: int) -> jax.Array:
    """Each pixel's neighbour at that offset, and 0 outside."""
    return jax.lax.pad(u, jnp.zeros((), u.dtype), [(0, 0, 0), (-down, down, 0), (-across, across, 0)])


def _from_neighbours(u: jax.Array) -> jax.Array:
    sides = _shifted(u, 0, 1) + _shifted(u, 0, -1) + _shifted(u, 1, 0) + _shifted(u, -1, 0)
    corners = _shifted(u, 1, 1) + _shifted(u, 1, -1) + _shifted(u, -1, 1) + _shifted(u, -1, -1)
    return _SIDE_WEIGHT * sides + _CORNER_WEIGHT * corners


def _in_blocks(u: jax.Array) -> jax.Array:
    """(channels, H / 2, 2, W / 2, 2), with zeros to fill an odd side."""
    u = jnp.pad(u, ((0, 0), (0, u.shape[1] % 2), (0, u.shape[2] % 2)))
    return u.reshape(len(u), u.shape[1] // 2, 2, u.shape[2] // 2, 2)


def _block_sums(u: jax.Array) -> jax.Array:
    blocks = _in_blocks(u)
    return blocks[:, :, 0, :, 0] + blocks[:, :, 0, :, 1] + blocks[:, :, 1, :, 0] + blocks[:, :, 1, :, 1]


class _Grid(NamedTuple):
    """A like system on four neighbours: each cell's ties to known pixels, and to the cells below and to its right."""

    anchor: jax.Array
    below: jax.Array
    right: jax.Array

    def diagonal(self) -> jax.Array:
        return self.anchor + self.below + self.right + _shifted(self.below, -1, 0) + _shifted(self.right, 0, -1)

    def pull(self, u: jax.Array) -> jax.Array:
        ahead = self.below * _shifted(u, 1, 0) + self.right * _shifted(u, 0, 1)
        return ahead + _shifted(self.below * u, -1, 0) + _shifted(self.right * u, 0, -1)

    def coarser(self) -> _Grid:
        # Ties between blocks are halved, since a smooth change spreads over two cells where the blocks jump.
        below, right = _in_blocks(self.below)[:, :, 1].mean(3), _in_blocks(self.right)[..., 1].mean(2)
        return _Grid(_block_sums(self.anchor), below, right)


def _levels(grid: _Grid) -> list[tuple[_Grid, jax.Array]]:
    """Each grid down to a single cell, with its step size for each cell."""
    diagonal = grid.diagonal()
    steps = jnp.where(diagonal > 0, _DAMPING / jnp.where(diagonal > 0, diagonal, 1), 0)
    return [(grid, steps), *(_levels(grid.coarser()) if diagonal.size > 1 else [])]


def _rough_solution(levels: list[tuple[_Grid, jax.Array]], load: jax.Array) -> jax.Array:
    """One multigrid cycle: smooth, correct on the coarser grids, and smooth again."""
    (grid, steps), *coarser = levels
    u = steps * load
    if not coarser:
        return u
    residual = (1 - _DAMPING) * load + grid.pull(u)
    correction = _rough_solution(coarser, jax.lax.optimization_barrier(_block_sums(residual)))
    enlarged = correction.repeat(2, 1).repeat(2, 2)[:, : u.shape[1], : u.shape[2]]
    u = jax.lax.optimization_barrier(jnp.where(steps > 0, u + enlarged, 0))
    return jax.lax.optimization_barrier((1 - _DAMPING) * u + steps * (load + grid.pull(u)))


def interpolate(image: jax.Array, kept: jax.Array) -> jax.Array:
    """An (H, W, C) image with its pixels outside the (H, W) mask filled in. If none is kept, they are 0."""
    channels, removed = jnp.moveaxis(image, 2, 0).astype(jnp.float32), (~kept[None]).astype(jnp.float32)
    total_weight = _from_neighbours(jnp.ones_like(removed))
    ties = (_EDGE_WEIGHT * removed * _shifted(removed, *offset) for offset in ((1, 0), (0, 1)))
    levels = _levels(_Grid(removed * _from_neighbours(1 - removed), *ties))
    known = jnp.where(kept[None], channels, 0)
    filling, _ = jax.scipy.sparse.linalg.cg(
        lambda u: removed * (total_weight * u - _from_neighbours(removed * u)),
        removed * _from_neighbours(known),
        tol=_TOLERANCE,
        maxiter=_MOST_STEPS,
        M=functools.partial(_rough_solution, levels),
    )
    return jnp.moveaxis(known + removed * filling, 0, 2)
