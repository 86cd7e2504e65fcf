"""The search problem: an order of features, scored by a set function over its prefixes.

Each prefix D has two sides: side 0 is f(without D), a point of the LeRF curve, and side 1 is f(only D), a
point of the MoRF curve. An objective is a weight for each side.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtrace.core.pytrees import choose, pytree, static

OBJECTIVES = {"le-mo": (1, -1), "le": (1, 0), "mo": (0, -1)}
UNUSABLE = -1e30
"""The gain of a prefix whose score is not finite: below any real sum, and small enough to add up."""


@pytree
class Route:
    """An order with what is known of its curves.

    Attributes:
        order: (t,) features, from least to most important.
        scores: (2, t + 1), for each side and each prefix length.
        known: (2, t + 1), whether that score was measured.
    """

    order: jax.Array
    scores: jax.Array
    known: jax.Array

    @classmethod
    def unscored(cls, order: jax.Array) -> Route:
        shape = (2, len(order) + 1)
        return cls(order.astype(jnp.int32), jnp.zeros(shape, jnp.float32), jnp.zeros(shape, bool))

    def learn(self, scores: jax.Array, measured: jax.Array) -> Route:
        return Route(self.order, jnp.where(measured, scores, self.scores), self.known | measured)

    def changed(self, order: jax.Array, lengths: jax.Array, scores: jax.Array, sides: jax.Array) -> Route:
        """Another order, with (2, n) scores of these `sides` at the lengths where it differs. t + 1 is no length."""
        known = self.known.at[:, lengths].set(jnp.broadcast_to(sides, scores.shape), mode="drop")
        return Route(order, self.scores.at[:, lengths].set(scores, mode="drop"), known)


def ranks(order: jax.Array) -> jax.Array:
    """The position of each feature.

    Args:
        order: (t,) features, from least to most important.

    Returns:
        (t,) positions.

    Example:
        >>> jtrace.search.ranks(jnp.array([2, 0, 1])).tolist()
        [1, 2, 0]
    """
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


def paired_order(key: jax.Array, size: int, number: jax.Array) -> jax.Array:
    """One of a series of random orders, in which each is followed by its reverse. That cancels much of their noise."""
    order = jax.random.permutation(jax.random.fold_in(key, number // 2), size)
    return jnp.where(number % 2, order[::-1], order)


def prefixes(order: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
    """The sets that an order deletes first.

    Args:
        order: (t,) features, from least to most important.
        lengths: (n,) sizes of the sets; by default 0 to t.

    Returns:
        (n, t), whether each set holds each feature.

    Example:
        >>> jtrace.search.prefixes(jnp.array([1, 0])).tolist()
        [[False, False], [False, True], [True, True]]
    """
    return ranks(order)[None] < (jnp.arange(len(order) + 1) if lengths is None else lengths)[:, None]


def both_sides(sets: jax.Array) -> jax.Array:
    """The masks that score sets on the LeRF and the MoRF curve.

    Args:
        sets: (..., n, t) booleans, such as `prefixes` gives.

    Returns:
        (..., 2, n, t) masks of what is kept: all but each set, and then only that set.

    Example:
        >>> jtrace.search.both_sides(jnp.array([[True, False]])).tolist()
        [[[False, True]], [[True, False]]]
    """
    return jnp.stack([~sets, sets], -3)


def size_class(count: int) -> int:
    """The next number that is 4, 5, 6 or 7 times a power of two."""
    unit = 1 << max(count.bit_length() - 3, 0)
    return -(-count // unit) * unit


@pytree
class Problem:
    """What a solver knows before it measures anything.

    Attributes:
        count: The features that exist. Those from `count` to `size` are empty and stay last in every order.
        size: t, the static length of an order.
        budget: The most evaluations of the whole search; 2^31 - 1 if it has no limit.
        probability: Whether scores lie between 0 and 1, which lets solvers skip saturated ones.
        size_class: A static number at most a quarter above the budget, from which to size arrays; None for no limit.
            Budgets of one class share their compiled code.
    """

    count: jax.Array
    budget: Any
    size: int = static()
    objective: str = static()
    probability: bool = static()
    size_class: int | None = static()

    def require_budget(self, least: int, purpose: str) -> None:
        """For a solver's `cost`, where the budget is still a plain number."""
        if self.budget < least:
            raise ValueError(
                f"A budget of {self.budget} is too small for {self.size} features: {purpose} takes {least}."
            )

    @property
    def weights(self) -> tuple[int, int]:
        return OBJECTIVES[self.objective]

    @property
    def sides(self) -> int:
        return sum(map(abs, self.weights))

    def used(self) -> jax.Array:
        """(2, 1): whether the objective reads each side."""
        return jnp.array(self.weights, bool)[:, None]

    def existing(self) -> jax.Array:
        """(t,): the features that are not empty."""
        return jnp.arange(self.size) < self.count

    def interior(self) -> jax.Array:
        """(t + 1,): the prefix lengths whose sets depend on the order."""
        length = jnp.arange(self.size + 1)
        return (length > 0) & (length < self.count)

    def gain(self, scores: jax.Array) -> jax.Array:
        """What prefixes add to the sum that solvers maximise: (..., 2, n) scores to (..., n)."""
        return weigh(self.weights, scores)

    def link(self, scores: jax.Array) -> jax.Array:
        """Scores on a scale where one feature's effect carries over: log-odds, which do not saturate."""
        linked = jax.scipy.special.logit(jnp.clip(scores, 1e-30, 1 - 1e-7)) if self.probability else scores
        return jnp.where(jnp.isfinite(linked), linked, 0)

    def unlink(self, linked: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(linked) if self.probability else linked

    def value(self, scores: jax.Array) -> jax.Array:
        """That sum for one order's (2, t + 1) scores."""
        return jnp.where(self.interior(), self.gain(scores), 0).sum()

    def area(self, scores: jax.Array) -> jax.Array:
        """The reported score: the LeRF area, the MoRF area, or their difference."""
        lengths = jnp.minimum(jnp.arange(self.size + 1), self.count)  # empty features take no room
        lerf, morf = (jnp.trapezoid(side[lengths], (lengths / self.count).astype(jnp.float32)) for side in scores)
        return reported_score(self.objective, lerf, morf)

    def is_scored(self, route: Route) -> jax.Array:
        """Whether every score that the objective reads was measured."""
        return (route.known | ~self.used()).all()

    def better_of(self, route: Route, other: Route) -> Route:
        """The one with the higher measured sum; `route` if they are level."""
        wins = self.is_scored(other) & (~self.is_scored(route) | (self.value(other.scores) > self.value(route.scores)))
        return choose(wins, other, route)

    def reversed(self, route: Route) -> Route:
        """The same features from the other end, whose LeRF curve is the route's MoRF curve."""
        position = jnp.arange(self.size)
        order = route.order[jnp.where(position < self.count, self.count - 1 - position, position)]
        length = jnp.maximum(self.count - jnp.arange(self.size + 1), 0)
        return Route(order, route.scores[::-1, length], route.known[::-1, length])

    def missing(self, route: Route) -> jax.Array:
        """(2, t + 1): the scores to measure before `close` can complete both curves."""
        return ~route.known & (self.interior() | (jnp.arange(self.size + 1) == 0))[None]

    def close(self, route: Route) -> Route:
        """Fills in the full prefix, whose two sides are the empty prefix's, swapped."""
        full = (jnp.arange(self.size + 1) >= self.count)[None]
        return route.learn(route.scores[::-1, :1], full & route.known[::-1, :1])

    def shuffled(self, key: jax.Array) -> jax.Array:
        """A uniformly random order."""
        feature = jnp.arange(self.size)
        draws = jax.random.uniform(key, (self.size,), jnp.float32)
        return jnp.argsort(jnp.where(feature < self.count, draws, feature + 1)).astype(jnp.int32)

    def with_objective(self, objective: str | None) -> Problem:
        return dataclasses.replace(self, objective=objective or self.objective)


def reported_score(objective: str, lerf_area: jax.Array, morf_area: jax.Array) -> jax.Array:
    return {"le-mo": lerf_area - morf_area, "le": lerf_area, "mo": morf_area}[objective]


def weigh(weights: tuple[int, int], scores: jax.Array) -> jax.Array:
    total = sum(weight * scores[..., side, :] for side, weight in enumerate(weights) if weight)
    return jnp.where(jnp.isfinite(total), total, UNUSABLE)


SetFunction = Callable[[jax.Array], jax.Array]
