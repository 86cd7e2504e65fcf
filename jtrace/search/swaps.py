"""The paper's neighbourhoods: orders that differ by one swap of two positions."""

import jax
import jax.numpy as jnp

from jtrace.core.pytrees import pytree
from jtrace.search.problem import Problem, Route, both_sides, prefixes

GRAPHS = ("complete", "bubble")


def longest_span(problem: Problem, graph: str) -> int:
    """The most prefixes that one swap changes."""
    return 1 if graph == "bubble" else max(problem.size - 1, 1)


def mean_cost(problem: Problem, graph: str) -> float:
    """The evaluations that a uniformly drawn swap takes on average."""
    return problem.sides * (1 if graph == "bubble" else (problem.size + 1) / 3)


@pytree
class Swap:
    """Exchanges the positions `first` < `second`, which changes the prefixes of lengths first + 1 to second."""

    first: jax.Array
    second: jax.Array

    def _lengths(self, span: int) -> tuple[jax.Array, jax.Array]:
        lengths = self.first + 1 + jnp.arange(span)
        return lengths, lengths <= self.second

    def reorder(self, order: jax.Array) -> jax.Array:
        return order.at[self.first].set(order[self.second]).at[self.second].set(order[self.first])

    def request(self, problem: Problem, route: Route, span: int) -> tuple[jax.Array, jax.Array]:
        """The (2, span, t) masks of the changed prefixes, and which of them are needed."""
        lengths, changed = self._lengths(span)
        sets = prefixes(self.reorder(route.order), lengths)
        return both_sides(sets), changed[None] & problem.used() & (self.second < problem.count)

    def gain(self, problem: Problem, route: Route, scores: jax.Array) -> jax.Array:
        """The change of the objective's sum, from the (2, span) answers to `request`."""
        lengths, changed = self._lengths(scores.shape[1])
        change = problem.gain(scores) - problem.gain(jnp.take(route.scores, lengths, 1, mode="clip"))
        return jnp.where(self.second < problem.count, jnp.where(changed, change, 0).sum(), -jnp.inf)

    def apply(self, problem: Problem, route: Route, scores: jax.Array) -> Route:
        lengths, changed = self._lengths(scores.shape[1])
        lengths = jnp.where(changed, lengths, problem.size + 1)
        return route.changed(self.reorder(route.order), lengths, scores, problem.used())
