"""Simulated annealing: Algorithm 1 of the TRACE paper."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtrace.core import backend, checks
from jtrace.core.pytrees import choose, pytree, static, take
from jtrace.search import swaps
from jtrace.search.problem import Problem, Route
from jtrace.search.recipes import Solvers, Start, starting
from jtrace.search.solver import Question, Solver
from jtrace.search.swaps import Swap

# Start, iterations, first temperature for probabilities, cooling.
PRESETS = {"appendix": (None, 5000, 0.1, 0.999), "released": ("greedy", 2000, 0.05, 0.998)}
_LOGIT_HEAT = 20  # how much hotter a preset is for scores that are not probabilities
_ACCELERATOR_PROPOSALS = 8


class _Chain(NamedTuple):
    route: Route
    iteration: jax.Array
    key: jax.Array


class _State(NamedTuple):
    route: Route
    done: jax.Array
    chains: _Chain


def draw(key: jax.Array, iteration: jax.Array, count: jax.Array, graph: str) -> tuple[Swap, jax.Array]:
    """One iteration's swap and its uniform draw for acceptance, whatever batch it is proposed in."""
    one, other, accept = jax.random.split(jax.random.fold_in(key, iteration), 3)
    a = jax.random.randint(one, (), 0, count - 1, jnp.int32)
    b = a + 1 if graph == "bubble" else jax.random.randint(other, (), 0, count, jnp.int32)
    a += a >= b
    return Swap(jnp.minimum(a, b), jnp.maximum(a, b)), jax.random.uniform(accept, dtype=jnp.float32)


@pytree
class Anneal(Solver):
    """See `anneal`. `temperatures` has one entry for each iteration."""

    temperatures: jax.Array
    graph: str = static()
    chains: int = static()
    proposals: int | None = static()
    last: bool = static()
    preset_heat: bool = static()
    preset_length: bool = static()

    def returns_last(self) -> bool:
        return self.last

    def _proposals(self, problem: Problem) -> int:
        # Discarded proposals would eat a budget, and a CPU gains nothing from a fuller batch.
        speculate = not backend.on_cpu() and problem.size_class is None
        return self.proposals or (max(_ACCELERATOR_PROPOSALS // self.chains, 1) if speculate else 1)

    def _step_cost(self, problem: Problem) -> float:
        return self.chains * swaps.mean_cost(problem, self.graph)

    def _iterations(self, problem: Problem) -> jax.Array:
        """A preset's schedule is shortened to cool within the budget."""
        length = jnp.int32(len(self.temperatures))
        affordable = jnp.ceil(jnp.minimum(problem.budget / self._step_cost(problem), length)).astype(jnp.int32)
        return affordable if self.preset_length else length

    def cost(self, problem: Problem) -> int:
        return math.ceil(len(self.temperatures) * self._step_cost(problem))

    def init(self, problem: Problem, start: Route, key: jax.Array | None) -> _State:
        keys = jax.random.split(checks.random_key(key, "anneal"), self.chains)
        return _State(start, problem.count < 2, jax.vmap(lambda key: _Chain(start, jnp.int32(0), key))(keys))

    def ask(self, problem: Problem, state: _State, left: jax.Array) -> Question:
        proposals = self._proposals(problem)
        span, ahead = swaps.longest_span(problem, self.graph), jnp.arange(proposals, dtype=jnp.int32)

        def request(chain: _Chain) -> tuple[jax.Array, jax.Array, tuple[Swap, jax.Array]]:
            draws = jax.vmap(lambda k: draw(chain.key, chain.iteration + k, problem.count, self.graph))(ahead)
            keep, needed = jax.vmap(lambda swap: swap.request(problem, chain.route, span))(draws[0])
            return keep, needed & (chain.iteration + ahead < self._iterations(problem))[:, None, None], draws

        return Question(*jax.vmap(request)(state.chains), typical=math.ceil(proposals * self._step_cost(problem)))

    def tell(self, problem: Problem, state: _State, question: Question, scores: jax.Array) -> _State:
        iterations, proposals = self._iterations(problem), self._proposals(problem)
        ahead = jnp.arange(proposals, dtype=jnp.int32)

        def advance(chain: _Chain, moves: Swap, uniforms: jax.Array, scores: jax.Array) -> _Chain:
            # All proposals assume that those before them fail. Those after the first success are drawn again
            # from the new order, so the chain is the one that single proposals would give.
            gains = jax.vmap(lambda swap, scores: swap.gain(problem, chain.route, scores))(moves, scores)
            place = jnp.round((chain.iteration + ahead) * (len(self.temperatures) / iterations)).astype(jnp.int32)
            heat = jnp.take(self.temperatures, place, mode="clip")
            heat *= _LOGIT_HEAT if self.preset_heat and not problem.probability else 1
            accepted = ((gains > 0) | (uniforms < jnp.exp(gains / heat))) & (chain.iteration + ahead < iterations)
            first = jnp.argmax(accepted).astype(jnp.int32)
            route = choose(accepted.any(), take(moves, first).apply(problem, chain.route, scores[first]), chain.route)
            return _Chain(route, chain.iteration + jnp.where(accepted.any(), first + 1, proposals), chain.key)

        moves, uniforms = question.notes
        chains = jax.vmap(advance)(state.chains, moves, uniforms, scores)
        leader = jnp.argmax(jax.vmap(problem.value)(chains.route.scores))
        return _State(take(chains.route, leader), (chains.iteration >= iterations).all(), chains)


def anneal(
    preset: str = "appendix",
    *,
    iterations: int | None = None,
    temperature: float | Callable[[Any], Any] | None = None,
    cooling: float | None = None,
    graph: str = "complete",
    start: Start = None,
    chains: int = 1,
    proposals: int | None = None,
    keep: str = "best",
) -> Solvers:
    """The paper's annealing. It needs a `key`, and measures only the prefixes that a swap changes.

    A swap that changes the plain sum over the curve by d is accepted with probability min(1, exp(d / T)).

    Args:
        preset: "appendix" (random start, 5,000 iterations, T = 0.1, cooling 0.999) or "released" (greedy
            start, 2,000, 0.05, 0.998). T is 20 times higher for logits. The arguments below override it.
        iterations: Proposals for each chain. Left out, the preset's schedule is shortened to fit a budget.
        temperature: The first temperature, or an Optax schedule: a function of the iteration.
        cooling: The factor on the temperature at each iteration, unless that is a schedule.
        graph: "complete" swaps any two positions, and "bubble" adjacent ones.
        start: "random", "greedy" or an order. In a chain, the default is the best order so far.
        chains: Independent chains from that start, which share each batch.
        proposals: How many of a chain's proposals share a batch. It changes the cost and not the chain.
        keep: "best" returns the best order seen; "last" the last, as the paper does (the best chain's).

    Returns:
        A solver, for `trace` and `solve`.

    Example:
        >>> worth, solver = jnp.array([3.0, -1.0, 2.0]), jtrace.search.anneal(iterations=30)
        >>> jtrace.search.solve(lambda keep: keep @ worth, 3, solver=solver, key=key).order.tolist()
        [1, 2, 0]
    """
    preset_start, length, heat, rate = PRESETS[checks.choice("preset", preset, PRESETS)]
    iteration = jnp.arange(length if iterations is None else checks.count("iterations", iterations, most=10**7))
    if callable(temperature):
        if cooling is not None:
            raise ValueError("Give either a schedule as the temperature or a cooling rate, not both.")
        temperatures = jax.vmap(lambda k: jnp.asarray(temperature(k), jnp.float32))(iteration)
    else:
        first = checks.real("temperature", heat if temperature is None else temperature, zero=True)
        factor = checks.real("cooling", rate if cooling is None else cooling, most=1)
        temperatures = first * factor ** iteration.astype(jnp.float32)
    solver = Anneal(
        temperatures,
        checks.choice("graph", graph, swaps.GRAPHS),
        checks.count("chains", chains),
        None if proposals is None else checks.count("proposals", proposals),
        last=checks.choice("keep", keep, ["best", "last"]) == "last",
        preset_heat=temperature is None,
        preset_length=iterations is None,
    )
    return starting(preset_start if start is None else start, solver)
