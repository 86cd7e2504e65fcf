"""Hill climbing and tabu search: score a whole neighbourhood in one batch, and take its best swap."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtrace.core import checks
from jtrace.core.pytrees import choose, pytree, static, take
from jtrace.search import swaps
from jtrace.search.problem import Problem, Route
from jtrace.search.recipes import Solvers, Start, starting
from jtrace.search.solver import Question, Solver
from jtrace.search.swaps import Swap

_MOST_MASK_VALUES = 2**25


class _State(NamedTuple):
    route: Route
    done: jax.Array
    steps: jax.Array
    idle: jax.Array
    best: jax.Array
    recent: jax.Array  # (tenure, 2): the pairs of features swapped last


@pytree
class Climb(Solver):
    """See `hill_climb` and `tabu`. With a tenure of 0 it only goes up."""

    graph: str = static()
    iterations: int = static()
    neighbours: int | None = static()
    tenure: int = static()

    def _pairs(self, problem: Problem) -> int:
        t = problem.size
        return max(t - 1 if self.graph == "bubble" else t * (t - 1) // 2, 1)

    def _width(self, problem: Problem) -> int:
        """The swaps of one step: all, unless memory or the budget would then allow too few steps."""
        limits = [
            self._pairs(problem),
            _MOST_MASK_VALUES // (2 * problem.size * swaps.longest_span(problem, self.graph)),
        ]
        if self.neighbours:
            limits.append(self.neighbours)
        elif problem.size_class:
            limits.append(int(problem.size_class / swaps.mean_cost(problem, self.graph) / (2 * problem.size)))
        return max(min(limits), 1)

    def _slices(self, problem: Problem) -> int:
        return math.ceil(self._pairs(problem) / self._width(problem))

    def cost(self, problem: Problem) -> int:
        return math.ceil(self.iterations * self._pairs(problem) * swaps.mean_cost(problem, self.graph))

    def init(self, problem: Problem, start: Route, key: jax.Array | None) -> _State:
        recent = jnp.full((self.tenure, 2), -1, jnp.int32)
        return _State(start, problem.count < 2, jnp.int32(0), jnp.int32(0), problem.value(start.scores), recent)

    def ask(self, problem: Problem, state: _State, left: jax.Array) -> Question:
        t, route = max(problem.size, 2), state.route
        width, slices = self._width(problem), self._slices(problem)
        pairs = np.stack((np.arange(t - 1), np.arange(1, t)) if self.graph == "bubble" else np.triu_indices(t, 1))
        # A fixed shuffle makes each slice a fair sample of the neighbourhood.
        pairs = np.random.default_rng(0).permutation(pairs.astype(np.int32), axis=1)
        moves = Swap(*jnp.take(pairs, state.steps % slices * width + jnp.arange(width), 1, mode="wrap"))

        span = swaps.longest_span(problem, self.graph)
        keep, needed = jax.vmap(lambda swap: swap.request(problem, route, span))(moves)
        return Question(keep, needed, notes=moves, typical=math.ceil(width * swaps.mean_cost(problem, self.graph)))

    def tell(self, problem: Problem, state: _State, question: Question, scores: jax.Array) -> _State:
        route, moves, slices = state.route, question.notes, self._slices(problem)
        gains = jax.vmap(lambda swap, scores: swap.gain(problem, route, scores))(moves, scores)

        swapped = jnp.sort(route.order[jnp.stack([moves.first, moves.second], 1)], 1)
        forbidden = (swapped[:, None] == state.recent[None]).all(2).any(1)
        gains = jnp.where(forbidden & (problem.value(route.scores) + gains <= state.best), -jnp.inf, gains)
        pick = jnp.argmax(gains)
        moving = gains[pick] > (-jnp.inf if self.tenure else 0)
        route = choose(moving, take(moves, pick).apply(problem, route, scores[pick]), route)

        recent = jnp.concatenate([jnp.where(moving, swapped[pick], -1)[None], state.recent])[: self.tenure]
        steps, idle = state.steps + 1, jnp.where(moving, 0, state.idle + 1)
        done = (idle >= slices + self.tenure) | (steps // slices >= self.iterations)
        return _State(route, done, steps, idle, jnp.maximum(state.best, problem.value(route.scores)), recent)


def _climb(graph: str, iterations: int, neighbours: int | None, tenure: int, start: Start) -> Solvers:
    width = None if neighbours is None else checks.count("neighbours", neighbours)
    graph = checks.choice("graph", graph, swaps.GRAPHS)
    return starting(start, Climb(graph, checks.count("iterations", iterations), width, tenure))


def hill_climb(
    *, graph: str = "complete", iterations: int = 200, neighbours: int | None = None, start: Start = None
) -> Solvers:
    """Takes the best swap until none improves the order.

    Args:
        graph: "complete" swaps any two positions, and "bubble" adjacent ones.
        iterations: The most passes over the neighbourhood.
        neighbours: The swaps that one step scores. The default is all of them, or as many as leave a budget
            room for 2t steps; steps then go through the neighbourhood slice by slice.
        start: "random", "greedy" or an order. The default is the best order so far in a chain, and otherwise
            a random order, or without a key the features' own.

    Returns:
        A solver, for `trace` and `solve`.

    Example:
        >>> worth, solver = jnp.array([3.0, -1.0, 2.0]), jtrace.search.hill_climb()
        >>> jtrace.search.solve(lambda keep: keep @ worth, 3, solver=solver).order.tolist()
        [1, 2, 0]
    """
    return _climb(graph, iterations, neighbours, 0, start)


def tabu(
    *,
    graph: str = "complete",
    iterations: int = 100,
    tenure: int = 10,
    neighbours: int | None = None,
    start: Start = None,
) -> Solvers:
    """Takes the best swap even if it is worse (Glover, 1986).

    Args:
        graph: "complete" swaps any two positions, and "bubble" adjacent ones.
        iterations: The most passes over the neighbourhood.
        tenure: The steps for which two swapped features may not swap again, unless that sets a record.
        neighbours: The swaps that one step scores. The default is all, or as many as leave a budget room for 2t steps.
        start: "random", "greedy" or an order. In a chain, the default is the best order so far.

    Returns:
        A solver, for `trace` and `solve`.

    Example:
        >>> worth, solver = jnp.array([3.0, -1.0, 2.0]), jtrace.search.tabu(iterations=5)
        >>> jtrace.search.solve(lambda keep: keep @ worth, 3, solver=solver).order.tolist()
        [1, 2, 0]
    """
    return _climb(graph, iterations, neighbours, checks.count("tenure", tenure), start)
