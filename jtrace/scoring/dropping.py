"""Removing a vision transformer's patches by leaving their tokens out.

The model has a `patch_size`, and `on_patches(image, room, keep)`: the logits for (n, patches) masks that keep at most
`room` patches each.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jtrace.core import batching, loops
from jtrace.core.binding import bind, compiled, is_traced
from jtrace.core.pytrees import pytree, static
from jtrace.graph.passes.optimize import optimize
from jtrace.graph.program import Model, Program
from jtrace.graph.tracing import attribute
from jtrace.inputs.example import Example, is_image
from jtrace.inputs.features import Features
from jtrace.scoring.batch_size import batch_limit
from jtrace.scoring.classifier import trace_for
from jtrace.scoring.outputs import Output
from jtrace.scoring.scorer import Scorer, make_scorer
from jtrace.scoring.targets import Target, without_name

_LENGTHS = 3  # of sequence, for each of which the network is compiled
_LEAST_SORTED = 32  # masks


@pytree
class Dropping:
    """`shorter` are the model's programs for at most `rooms` patches. A scorer's own has room for all."""

    shorter: list[Program]
    rooms: tuple[int, ...] = static()
    patch_size: int = static()
    batch: int = static()

    @property
    def sorted_together(self) -> int:
        """A batch costs what its fullest mask does, so several batches' masks are sorted by how much they keep."""
        return max(self.batch, _LEAST_SORTED)

    def __call__(self, scorer: Scorer, features: Features, keep: jax.Array) -> jax.Array:
        chunks, size = batching.even_chunks(len(keep), self.batch)
        patches, order = _sorted_patches(features, self.patch_size, keep, chunks, size)
        score_chunk = bind(_score_chunk, self, scorer, patches, order)
        return loops.accumulate(score_chunk, jnp.zeros(len(keep), jnp.float32), chunks)


@compiled
def _sorted_patches(
    features: Features, patch_size: int, keep: jax.Array, chunks: int, size: int
) -> tuple[jax.Array, jax.Array]:
    """(chunks, size, patches) masks from the emptiest to the fullest, and the row of `keep` that each stands for."""
    of_patches = Features(features.ids[::patch_size, ::patch_size].ravel(), features.size)
    patches = of_patches.at_positions(keep, True)
    order = jnp.pad(jnp.argsort(patches.sum(1)), (chunks * size - len(keep), 0), "edge").reshape(chunks, size)
    return patches[order], order


@compiled
def _score_chunk(
    dropping: Dropping, scorer: Scorer, patches: jax.Array, order: jax.Array, scores: jax.Array, chunk: jax.Array
) -> jax.Array:
    return scores.at[order[chunk]].set(_score_batch(dropping, scorer, patches[chunk]))


def _score_batch(dropping: Dropping, scorer: Scorer, patches: jax.Array) -> jax.Array:
    scorers = [*(dataclasses.replace(scorer, model=program) for program in dropping.shorter), scorer]
    outgrown = (patches.sum(1).max() > jnp.array(dropping.rooms, jnp.int32)).sum()
    return jax.lax.switch(outgrown, [functools.partial(Scorer.__call__, one) for one in scorers], patches)


def _check_whole_patches(features: Features, x: jax.Array, patch_size: int) -> None:
    if is_traced(features):
        raise ValueError("references.drop must see that features are whole patches, so their ids cannot be traced.")
    ids = np.asarray(features.ids)
    if ids.shape == x.shape[:2]:
        corners = ids[::patch_size, ::patch_size].repeat(patch_size, 0).repeat(patch_size, 1)
        if np.array_equal(corners, ids):
            return
    raise ValueError(
        f"references.drop removes whole patches of {patch_size} pixels. Pass a grid that is made of them, such as "
        f"features={x.shape[0] // patch_size}."
    )


def make_dropping(
    model: Model, x: Example, target: Target, output: Output, features: Features, batch_size: int | None
) -> tuple[Scorer, Dropping]:
    on_patches, patch_size = attribute(model, "on_patches"), attribute(model, "patch_size")
    if on_patches is None or not is_image(x):
        raise ValueError(
            "references.drop needs a vision transformer with on_patches, such as jtrace's ViT, and an image."
        )
    _check_whole_patches(features, x, patch_size)
    everything = jnp.ones(math.prod(side // patch_size for side in x.shape[:2]), bool)
    *rooms, most = sorted({math.ceil(len(everything) * (1 + step) / _LENGTHS) for step in range(_LENGTHS)})
    scorer = make_scorer(bind(on_patches, x, most), everything, without_name(model, target), output)
    shorter = [optimize(trace_for(output, bind(on_patches, x, room), everything)) for room in rooms]
    return scorer, Dropping(shorter, tuple(rooms), patch_size, batch_limit(batch_size, scorer.model, x))
