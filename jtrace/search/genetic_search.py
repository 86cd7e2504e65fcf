"""A genetic algorithm over orders."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jtrace.core import checks
from jtrace.core.pytrees import pytree, static, take
from jtrace.search.annealing import draw
from jtrace.search.problem import Problem, Route, both_sides, prefixes, ranks
from jtrace.search.solver import Question, Solver

_MOST_MASK_VALUES = 2**26


class _State(NamedTuple):
    route: Route
    done: jax.Array
    population: Route  # best first
    generation: jax.Array
    key: jax.Array


def _breed(problem: Problem, orders: jax.Array, mutation: jax.Array, key: jax.Array) -> jax.Array:
    """One child of two tournament winners, by order crossover and perhaps a swap."""
    parents_key, key = jax.random.split(key)
    mother, father = orders[jax.random.randint(parents_key, (2, 2), 0, len(orders), jnp.int32).min(1)]
    (cut, _), (swap, chance) = (draw(key, jnp.int32(k), problem.count, "complete") for k in range(2))
    # The mother's features inside the cut keep their places; the rest take the father's sequence.
    position = jnp.arange(problem.size)
    inside = (position >= cut.first) & (position <= cut.second)
    rest = father[jnp.argsort(inside[ranks(mother)][father])]
    child = jnp.where(inside, mother, rest[jnp.cumsum(~inside) - 1])
    return jnp.where(chance < mutation, swap.reorder(child), child)


@pytree
class Genetic(Solver):
    """See `genetic`."""

    mutation: jax.Array
    population: int = static()
    generations: int = static()

    def _size(self, problem: Problem) -> int:
        """The population, or as much of it as memory allows and a budget can breed eight times."""
        each = problem.sides * problem.size
        limit = min(_MOST_MASK_VALUES // (2 * problem.size**2), (problem.size_class or 2**31) // (8 * each))
        return max(min(self.population, limit), 2)

    def cost(self, problem: Problem) -> int:
        return self.generations * self._size(problem) * problem.sides * problem.size

    def init(self, problem: Problem, start: Route, key: jax.Array | None) -> _State:
        population = jax.tree.map(lambda leaf: jnp.stack([leaf] * self._size(problem)), start)
        return _State(start, problem.count < 2, population, jnp.int32(0), checks.random_key(key, "genetic"))

    def ask(self, problem: Problem, state: _State, left: jax.Array) -> Question:
        size, founding = self._size(problem), state.generation == 0
        keys = jax.random.split(jax.random.fold_in(state.key, state.generation), size)
        bred = jax.vmap(lambda key: _breed(problem, state.population.order, self.mutation, key))(keys)
        orders = jnp.where(founding, jax.vmap(problem.shuffled)(keys), bred)

        needed = problem.interior()[None] & problem.used()
        keep = both_sides(jax.vmap(prefixes)(orders))
        return Question(keep, needed, notes=orders, typical=size * problem.size // 2 + 1)

    def tell(self, problem: Problem, state: _State, question: Question, scores: jax.Array) -> _State:
        size, orders, needed = self._size(problem), question.notes, question.needed
        ends = state.route.known & ~problem.interior()[None]
        children = jax.vmap(lambda order, new: Route(order, state.route.scores, ends).learn(new, needed))(
            orders, scores
        )

        everyone = jax.tree.map(lambda *both: jnp.concatenate(both), state.population, children)
        values = jax.vmap(problem.value)(everyone.scores)
        # Copies would take over the population, so each order survives once while there are others.
        same = (everyone.order[:, None] == everyone.order[None]).all(2)
        population = take(everyone, jnp.lexsort((-values, jnp.tril(same, -1).any(1)))[:size])
        generation = state.generation + 1
        return _State(take(population, 0), generation >= self.generations, population, generation, state.key)


def genetic(*, population: int = 32, generations: int = 150, mutation: float = 0.5) -> Solver:
    """A genetic algorithm with tournaments, order crossover and survival of the best. It needs a `key`.

    Args:
        population: The orders kept, and the children of each generation. A small budget shrinks it.
        generations: How many are bred, counting the random first one.
        mutation: The chance that a child gets a random swap.

    Returns:
        A solver, for `trace` and `solve`.

    Example:
        >>> worth, solver = jnp.array([3.0, -1.0, 2.0]), jtrace.search.genetic(population=8, generations=5)
        >>> jtrace.search.solve(lambda keep: keep @ worth, 3, solver=solver, key=key).order.tolist()
        [1, 2, 0]
    """
    chance = checks.real("mutation", mutation, zero=True, most=1)
    return Genetic(chance, checks.count("population", population, 2, 1024), checks.count("generations", generations))
