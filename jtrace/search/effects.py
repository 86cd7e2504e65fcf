"""What moving one feature along an order would do, estimated from a few probes.

A move changes each prefix on the way by that feature alone, and what the feature does to one prefix is close
to what it does to the next.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtrace.search.problem import Problem, Route, prefixes, ranks

_OLD_WEIGHT = 0.1  # an earlier estimate counts like a measurement three positions away


class Windows(NamedTuple):
    """The prefixes that a move from each of (n,) positions can change: `reach` of them each way."""

    here: jax.Array
    reach: int

    @property
    def shifts(self) -> np.ndarray:
        """(window,): the move that just reaches each prefix, -reach to -1 and then 1 to reach."""
        return np.r_[-self.reach : 0, 1 : self.reach + 1].astype(np.int32)

    @property
    def lengths(self) -> jax.Array:
        return self.here[:, None] + (self.shifts + (self.shifts < 0))[None]

    @property
    def sources(self) -> jax.Array:
        """A changed prefix is the next shorter one with the feature, or the next longer one without it."""
        return self.lengths + np.sign(self.shifts)[None]

    def inside(self, problem: Problem) -> jax.Array:
        return (self.lengths > 0) & (self.lengths < problem.count)

    def changed_sets(self, order: jax.Array) -> jax.Array:
        """(n, window, t): the prefixes as a move would leave them."""
        mover = jnp.arange(len(order))[None] == order[self.here][:, None]
        return jax.vmap(prefixes, (None, 0))(order, self.sources) ^ mover[:, None]

    def effect(self, problem: Problem, route: Route, scores: jax.Array) -> jax.Array:
        """From the changed prefixes' (n, 2, window) scores, what deleting the feature adds to a linked score."""
        return (at(problem.link(route.scores), self.sources) - problem.link(scores)) * self._signs

    def scores(self, problem: Problem, route: Route, effect: jax.Array) -> jax.Array:
        """The inverse of `effect`."""
        return problem.unlink(at(problem.link(route.scores), self.sources) - effect * self._signs)

    @property
    def _signs(self) -> np.ndarray:
        return np.sign(self.shifts).astype(np.float32)[None, None]

    def best_moves(
        self, problem: Problem, route: Route, scores: jax.Array, allowed: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The best shift from each position and its gain, given those scores. The nearest of equals wins."""
        change = problem.gain(scores) - problem.gain(at(route.scores, self.lengths))
        left, right = jnp.split(jnp.where(allowed & self.inside(problem), change, -jnp.inf), 2, 1)
        gains = jnp.stack([left[:, ::-1].cumsum(1), right.cumsum(1)], 2).reshape(len(change), -1)
        best = gains.argmax(1).astype(jnp.int32)
        return (best // 2 + 1) * (best % 2 * 2 - 1), gains.max(1)


def at(values: jax.Array, lengths: jax.Array) -> jax.Array:
    """(2, t + 1) values at (n, window) lengths, as (n, 2, window)."""
    return jnp.take(values, lengths, 1, mode="clip").swapaxes(0, 1)


class Effects(NamedTuple):
    """Each feature's effect on both sides of the prefixes in its window. All are (t, 2, window)."""

    size: jax.Array
    estimated: jax.Array
    measured: jax.Array  # on the prefix as it is now

    @classmethod
    def unknown(cls, features: int, reach: int) -> Effects:
        nowhere = jnp.zeros((features, 2, 2 * reach), bool)
        return cls(nowhere.astype(jnp.float32), nowhere, nowhere)

    def learn(self, feature: jax.Array, size: jax.Array, fresh: jax.Array, fill: jax.Array) -> Effects:
        """Enters one feature's `fresh` (2, window) measurements, and interpolates where `fill` says."""
        measured, size = self.measured[feature] | fresh, jnp.where(fresh, size, self.size[feature])
        place = np.arange(size.shape[1])
        distance = np.abs(np.subtract.outer(place, place))
        nearness = 1 / np.maximum(distance, 1) ** 2
        weight = measured[:, None] * nearness.astype(np.float32)[None]
        old = jnp.float32(_OLD_WEIGHT) * self.estimated[feature]
        between = ((weight * size[:, None]).sum(2) + old * size) / jnp.maximum(weight.sum(2) + old, 1e-9)
        fill &= fresh.any() & ~measured & measured.any(1, keepdims=True)
        row = Effects(jnp.where(fill, between, size), self.estimated[feature] | measured | fill, measured)
        return jax.tree.map(lambda table, row: table.at[feature].set(row), self, row)

    def _windows(self, order: jax.Array) -> Windows:
        return Windows(ranks(order), self.size.shape[2] // 2)

    def after_move(self, order: jax.Array, here: jax.Array, shift: jax.Array) -> Effects:
        """The mover's window goes with it. What was measured on a prefix that changed is an estimate now."""
        windows, feature = self._windows(order), order[here]
        low, high = jnp.minimum(here, here + shift), jnp.maximum(here, here + shift)
        passed = (windows.here >= low) & (windows.here <= high)
        stale = passed[:, None] | ((windows.sources > low) & (windows.sources <= high))

        def follow(table: jax.Array) -> jax.Array:
            place = jnp.arange(table.shape[2]) + shift
            row = jnp.take(table[feature], place, 1, mode="clip")
            return table.at[feature].set(row * ((place >= 0) & (place < table.shape[2]))[None])

        return Effects(follow(self.size), follow(self.estimated), self.measured & ~stale[:, None])

    def best_moves(self, problem: Problem, route: Route, movable: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each feature's most promising shift, and its predicted gain."""
        windows = self._windows(route.order)
        guess = jnp.where(self.estimated, windows.scores(problem, route, self.size), at(route.scores, windows.lengths))
        return windows.best_moves(problem, route, guess, movable[:, None])
