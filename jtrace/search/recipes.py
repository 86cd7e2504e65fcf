"""Solvers in sequence, and the default sequence."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jtrace.core import checks
from jtrace.core.pytrees import pytree
from jtrace.search.beam_search import Beam, greedy
from jtrace.search.exact_search import MOST_EXACT_FEATURES, exact
from jtrace.search.problem import Problem, Route, ranks
from jtrace.search.reinsertion import reinsert
from jtrace.search.solver import Question, Solver
from jtrace.search.surrogate_search.solver import MOST_MODELLED_FEATURES, Surrogate, surrogate

Solvers = Solver | tuple["Solvers", ...]
Start = str | ArrayLike | None

_SURROGATE_BUDGET, _BEAM_BUDGET = 4000, 22_000
_REINSERTION_SHARE = 0.5  # of the budget, at most
_REINSERTION_CHILDREN = 48  # it has most of its gain for the price of this many children a level
_LEAST_QUOTA = 16  # below this a wider beam gains more than reinsertion
_CHILDREN = 7
_MOST_STATE_VALUES = 2**22


def flattened(solver: Solvers) -> tuple[Solver, ...]:
    if isinstance(solver, Solver):
        return (solver,)
    if not isinstance(solver, tuple) or not solver:
        raise ValueError(f"solver must come from jtrace.search, such as jtrace.search.anneal(); got {solver!r}.")
    flat = tuple(one for part in solver for one in flattened(part))
    if any(isinstance(one, Given) for one in flat[1:]):
        raise ValueError("Only the first solver of a chain takes a start; the others go on from the best order.")
    return flat


def chain(*solvers: Solvers) -> Solvers:
    """Runs solvers in turn on one budget. Each starts from the best order so far.

    Args:
        solvers: Solvers, or chains of them.

    Returns:
        A solver, for `trace` and `solve`.

    Example:
        >>> worth = jnp.array([3.0, -1.0, 2.0])
        >>> solver = jtrace.search.chain(jtrace.search.greedy(), jtrace.search.reinsert())
        >>> jtrace.search.solve(lambda keep: keep @ worth, 3, solver=solver).order.tolist()
        [1, 2, 0]
    """
    return flattened(solvers)


class _State(NamedTuple):
    route: Route
    done: jax.Array


@pytree
class Given(Solver):
    """The order that a search starts from; with None, a random one."""

    order: jax.Array | None

    starts_scored: ClassVar[bool] = False

    def returns_last(self) -> bool:
        return True

    def cost(self, problem: Problem) -> int:
        if self.order is not None:
            checks.permutation(self.order, problem.size)
        return 0

    def init(self, problem: Problem, start: Route, key: jax.Array | None) -> _State:
        if self.order is None:
            return _State(Route.unscored(problem.shuffled(checks.random_key(key, 'start="random"'))), jnp.array(True))
        empty_last = jnp.argsort(jnp.where(self.order < problem.count, -1, self.order))
        return _State(Route.unscored(self.order[empty_last]), jnp.array(True))

    def ask(self, problem: Problem, state: _State, left: jax.Array) -> Question:
        return Question(jnp.zeros((1, problem.size), bool), jnp.array(False), typical=1)

    def tell(self, problem: Problem, state: _State, question: Question, scores: jax.Array) -> _State:
        return state


def starting(start: Start, solver: Solver) -> Solvers:
    """`solver` after whatever makes its start: "random", "greedy" (on Le, as the authors do) or an order."""
    if start is None:
        return solver
    if not isinstance(start, str):
        return chain(Given(jnp.asarray(start)), solver)
    is_random = checks.choice("start", start, ["random", "greedy"]) == "random"
    return chain(Given(None) if is_random else greedy("le"), solver)


def renumbered(solver: Solvers, old: jax.Array) -> Solvers:
    """The same solvers for features whose former numbers are `old`."""
    return tuple(
        Given(ranks(old)[checks.permutation(one.order, len(old))])
        if isinstance(one, Given) and one.order is not None
        else one
        for one in flattened(solver)
    )


def default_budget(size: int, saves_evaluations: bool) -> int:
    """Where the default solver's score has levelled off at 7x7, and in proportion for other sizes."""
    at_7x7 = _SURROGATE_BUDGET if saves_evaluations and size <= MOST_MODELLED_FEATURES else _BEAM_BUDGET
    return math.ceil(at_7x7 * size / 49)


def needs_budget(solver: Solvers) -> bool:
    """Whether it has no end of its own."""
    return any(isinstance(one, Surrogate) for one in flattened(solver))


def default(problem: Problem, saves_evaluations: bool) -> Solvers:
    """The exact optimum if the budget allows it. Otherwise the surrogate, where its own work is worth what it saves."""
    if problem.size <= MOST_EXACT_FEATURES and 2**problem.size <= problem.budget:
        return exact()
    if saves_evaluations and problem.size <= MOST_MODELLED_FEATURES:
        return surrogate()
    return _beam_and_reinsertion(problem)


def _beam_and_reinsertion(problem: Problem) -> Solvers:
    assert problem.size_class is not None
    t = problem.size
    # Each child of a level costs t evaluations over all levels. Probabilities mostly need one side.
    child = t * (1.15 if problem.probability else problem.sides)
    spare = max(problem.size_class - 3 * t, 1)
    reserve = max(min(_REINSERTION_SHARE * spare, _REINSERTION_CHILDREN * child, spare - _LEAST_QUOTA * child), 0)
    quota = max((spare - reserve) / child, 1)
    # A finer grid needs more children for each state, but never at the price of the second state.
    width = max(round(quota / max(_CHILDREN, math.sqrt(t))), 2 if quota >= 2 * _CHILDREN else 1)
    width = min(width, _MOST_STATE_VALUES // (8 * t), 2**14)
    building = Beam(
        np.int32(reserve * (problem.budget - 3 * t) / spare), width, width * max(round(quota / width), 1), None
    )
    # Now and then an early deletion belongs at the very end. Moves go that far if a sweep of them is affordable.
    # On logits, where no probe can be skipped, shorter moves make better use of the same budget.
    far = problem.probability and reserve >= (t - 1) * child
    return chain(building, reinsert(sweeps=8, reach=t) if far else reinsert(sweeps=8))
