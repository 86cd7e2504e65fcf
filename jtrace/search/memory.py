"""A table of the masks that a search has scored, so that it pays for each only once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jtrace.core.pytrees import pytree

_MOST_SLOTS = 2**17


@functools.cache
def _codes(size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**32, size=(3, size), dtype=np.uint32)


def fingerprint(masks: jax.Array) -> jax.Array:
    """96 bits, (n, 3) uint32, for each of (n, t) masks: sums of a fixed random code for each feature."""
    codes = _codes(masks.shape[1])
    return jnp.stack([jnp.where(masks, code[None], 0).sum(1, dtype=jnp.uint32) for code in codes], 1)


@pytree
class Lookup:
    """How each mask of a request gets its score.

    Attributes:
        fresh: The mask goes to the set function.
        source: The row whose score it takes: its own, or an equal mask's.
        stored: It was in the table, with the score `remembered`.
        owner: It is the row that takes its slot in the table.
    """

    prints: jax.Array
    fresh: jax.Array
    source: jax.Array
    stored: jax.Array
    remembered: jax.Array
    owner: jax.Array


@pytree
class Memory:
    """One entry for each slot; a newer mask evicts an older one, which costs a repeat and nothing else."""

    prints: jax.Array
    scores: jax.Array

    @classmethod
    def empty(cls, evaluations: int) -> Memory:
        slots = min(_MOST_SLOTS, 1 << (16 * evaluations).bit_length())
        return cls(jnp.ones((slots, 3), jnp.uint32), jnp.zeros(slots, jnp.float32))

    def _slots(self, prints: jax.Array) -> jax.Array:
        return (prints[:, 0] % len(self.scores)).astype(jnp.int32)

    def look_up(self, masks: jax.Array, needed: jax.Array) -> Lookup:
        prints, row = fingerprint(masks), jnp.arange(len(masks), dtype=jnp.int32)
        slot = self._slots(prints)
        stored = (self.prints[slot] == prints).all(1)
        wanted = needed & ~stored
        last = len(masks) - 1
        first = jnp.full(len(self.scores), last, jnp.int32).at[slot].min(jnp.where(wanted, row, last))[slot]
        source = jnp.where(wanted & (prints[first] == prints).all(1), first, row)
        return Lookup(prints, wanted & (source == row), source, stored, self.scores[slot], wanted & (first == row))

    def update(self, lookup: Lookup, fresh_scores: jax.Array) -> tuple[Memory, jax.Array]:
        """The table with the fresh scores in it, and the score of every row."""
        scores = jnp.where(lookup.stored, lookup.remembered, fresh_scores[lookup.source])
        slot = jnp.where(lookup.owner, self._slots(lookup.prints), len(self.scores))
        prints = self.prints.at[slot].set(lookup.prints, mode="drop")
        return Memory(prints, self.scores.at[slot].set(scores, mode="drop")), scores
