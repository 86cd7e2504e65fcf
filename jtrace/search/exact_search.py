"""The exact optimum, as a longest path through the lattice of subsets."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jtrace.core.pytrees import pytree
from jtrace.search.problem import Problem, Route
from jtrace.search.solver import Question, Solver

MOST_EXACT_FEATURES = 25
_STEP_BITS = 19


class _State(NamedTuple):
    route: Route
    done: jax.Array
    table: jax.Array  # bit j of the index is set when feature j is kept
    filled: jax.Array
    bound: jax.Array


def _extend(best: jax.Array, size: int) -> jax.Array:
    """For each subset, the largest entry among the subsets that lack one of its members."""
    result = jnp.full_like(best, -jnp.inf)
    for feature in range(size):
        without = best.reshape(-1, 2, 1 << feature)[:, :1]
        result = jnp.maximum(result, jnp.where(jnp.arange(2)[None, :, None] == 1, without, -jnp.inf).ravel())
    return result


def _optimum(problem: Problem, table: jax.Array) -> tuple[Route, jax.Array]:
    t, count = problem.size, problem.count
    subset, everything = jnp.arange(1 << t, dtype=jnp.int32), (1 << count) - 1
    members = jax.lax.population_count(subset)

    def sides(prefix: jax.Array) -> jax.Array:
        return jnp.stack([table[everything & ~prefix], table[everything & prefix]])

    gain = problem.gain(sides(subset))
    # After k rounds, `best` is right for the subsets of up to k members.
    best = jax.lax.fori_loop(1, count, lambda _, best: (gain + _extend(best, t)).at[0].set(0), jnp.zeros_like(gain))

    def peel(prefix: jax.Array, position: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        bits = 1 << jnp.arange(t, dtype=jnp.int32)
        last = jnp.argmax(jnp.where(prefix & bits > 0, best[prefix & ~bits], -jnp.inf)[::-1])
        feature = jnp.where(position < count, t - 1 - last, position).astype(jnp.int32)
        return prefix & ~(1 << feature), (feature, prefix)

    steps: tuple[jax.Array, jax.Array] = jax.lax.scan(peel, everything, jnp.arange(t), reverse=True)[1]
    order, prefixes = steps
    route = Route(order, sides(jnp.append(0, prefixes)), jnp.ones((2, t + 1), bool))

    real = jnp.where(subset <= everything, gain, -jnp.inf)
    winners = jax.lax.map(
        lambda k: jnp.argmax(jnp.where(members == k, real, -jnp.inf)), jnp.minimum(jnp.arange(t + 1), count)
    )
    return route, problem.area(sides(winners))


@pytree
class Exact(Solver):
    """See `exact`."""

    starts_scored: ClassVar[bool] = False
    keeps_budget: ClassVar[bool] = True

    def cost(self, problem: Problem) -> int:
        cost = 2**problem.size
        needs = f"The exact optimum of {problem.size} features takes 2^{problem.size}"
        needs += f" = {cost:,} evaluations" if problem.size < 64 else " evaluations"
        if problem.size > MOST_EXACT_FEATURES:
            raise ValueError(f"{needs}. It is limited to {MOST_EXACT_FEATURES} features: use fewer, or another solver.")
        if cost > problem.budget:
            raise ValueError(f"{needs}, but the budget is {problem.budget:,}.")
        return cost

    def init(self, problem: Problem, start: Route, key: jax.Array | None) -> _State:
        table = jnp.zeros(2**problem.size, jnp.float32)
        return _State(start, jnp.array(False), table, jnp.int32(0), jnp.float32(jnp.nan))

    def ask(self, problem: Problem, state: _State, left: jax.Array) -> Question:
        rows = 2 ** min(problem.size, _STEP_BITS)
        subset, subsets = state.filled + jnp.arange(rows, dtype=jnp.int32), 1 << problem.count
        keep = (subset[:, None] >> jnp.arange(problem.size)[None]) & 1 == 1
        # Only an earlier solver of a chain can have left too little.
        affordable = left >= subsets - state.filled
        return Question(keep, (subset < subsets) & affordable, notes=affordable, typical=rows, repeats=False)

    def tell(self, problem: Problem, state: _State, question: Question, scores: jax.Array) -> _State:
        rows, subsets, affordable = len(scores), 1 << problem.count, question.notes
        table = jax.lax.dynamic_update_slice(state.table, scores, (state.filled,))
        complete = affordable & (state.filled + rows >= subsets)
        route, bound = jax.lax.cond(complete, lambda: _optimum(problem, table), lambda: (state.route, state.bound))
        return _State(route, complete | ~affordable, table, state.filled + rows, bound)


def exact() -> Solver:
    """The best order, from all 2^t subsets, for up to 25 features.

    The result's `bound` is the paper's complete search: the score of the best subset of each size, whether
    or not they are nested. No order passes it.

    Returns:
        A solver, for `trace` and `solve`.

    Example:
        >>> worth, solver = jnp.array([3.0, -1.0, 2.0]), jtrace.search.exact()
        >>> jtrace.search.solve(lambda keep: keep @ worth, 3, solver=solver).order.tolist()
        [1, 2, 0]
    """
    return Exact()
