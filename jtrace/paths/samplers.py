"""Random paths. A path gives each input value a position that rises from 0 (the reference) to 1 (the input)."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jtrace.core import checks
from jtrace.core.binding import Bound, bind, compiled
from jtrace.core.pytrees import pytree
from jtrace.graph.function import Function, trace_function
from jtrace.paths import beta
from jtrace.paths.integrator import unflatten

Shape = tuple[int, ...]
PathFunction = Callable[[jax.Array, jax.Array, Shape], jax.Array]
"""A user's own path: `(key, time, shape)` to positions of that shape. One path has one key at all times."""

_TIME = jax.ShapeDtypeStruct((), jnp.float32)
_POPULATION, _SUCCESSES = 400, 100


def step_draws(key: jax.Array, steps: jax.Array, count: int) -> jax.Array:
    """Uniform draws, (len(steps), count), keyed by step so that batching does not change them."""
    return jax.vmap(lambda step: jax.random.uniform(jax.random.fold_in(key, step), (count,), jnp.float32))(steps)


@pytree
class StickBreaking:
    """See `stick_breaking`."""

    alpha: jax.Array
    base: Bound | Function | None

    def traced(self, key: jax.Array, shape: Shape) -> StickBreaking:
        """The sampler with its user's function as it computes now."""
        return self if self.base is None else StickBreaking(self.alpha, trace_function(self.base, _TIME))

    def _base(self, time: jax.Array) -> jax.Array:
        if self.base is None:
            return time
        start, here, end = (self.base(jnp.float32(t)) for t in (0, time, 1))
        return jnp.clip((here - start) / (end - start), 0, 1).astype(jnp.float32)

    def law(self, start: jax.Array, stop: jax.Array) -> jax.Array:
        """The quantile table of the share of the remaining way that is covered between two times."""
        before, after = self._base(start), self._base(stop)
        return beta.table(self.alpha * (after - before), self.alpha * (1 - after))

    def advance(self, key: jax.Array, position: jax.Array, steps: jax.Array, intervals: int) -> jax.Array:
        """The positions at consecutive `steps`, of `intervals` in all, from the position just before."""
        times = steps.astype(jnp.float32) / intervals
        laws = jax.vmap(self.law)((steps - 1).astype(jnp.float32) / intervals, times)
        shares = beta.quantiles(laws, step_draws(key, steps, position.size))

        def move(position: jax.Array, share: jax.Array) -> tuple[jax.Array, jax.Array]:
            position = position + share * (1 - position)
            return position, position

        return jax.lax.scan(move, position, unflatten(shares, position.shape), unroll=8)[1]


def _with_shape(path: PathFunction, shape: Shape, key: jax.Array, time: jax.Array) -> jax.Array:
    return path(key, time, shape)


def _without_shape(path: Function, key: jax.Array, time: jax.Array, shape: Shape) -> jax.Array:
    return path(key, time)


@pytree
class FromFunction:
    """A path whose position at any time follows from its key."""

    function: Bound

    def traced(self, key: jax.Array, shape: Shape) -> FromFunction:
        """The sampler with its function as it computes now, for paths of this shape."""
        function = trace_function(bind(_with_shape, self.function, shape), key, _TIME)
        return FromFunction(bind(_without_shape, function))

    def advance(self, key: jax.Array, position: jax.Array, steps: jax.Array, intervals: int) -> jax.Array:
        def at(time: jax.Array) -> jax.Array:
            return jnp.broadcast_to(self.function(key, time, position.shape), position.shape).astype(jnp.float32)

        return jax.vmap(at)(steps.astype(jnp.float32) / intervals)


Sampler = StickBreaking | FromFunction
Path = Sampler | PathFunction


def as_sampler(path: Path) -> Sampler:
    return path if isinstance(path, Sampler) else FromFunction(bind(path))


def stick_breaking(alpha: float = 10, base: Callable[[jax.Array], jax.Array] | None = None) -> Sampler:
    """SPI's paths: for each value, the CDF of a random measure made of Beta(1, alpha) sticks.

    They are sampled exactly at the steps, with no sticks: increments are jointly Dirichlet, so each step
    covers a Beta share of the remaining way.

    Args:
        alpha: Near 0 a value jumps once; a large one gives the base distribution's own CDF.
        base: The CDF of where sticks are placed, restricted here to [0, 1]. The default is uniform.

    Returns:
        A sampler, for `spi(path=...)`.

    Example:
        >>> path = jtrace.paths.stick_breaking(1.0, base=jnp.square)
        >>> jtrace.spi(model, x, key=key, path=path, paths=2, steps=4).values.shape
        (16, 16, 3)
    """
    return StickBreaking(checks.real("alpha", alpha, most=1e12), None if base is None else bind(base))


def _straight(key: jax.Array, time: jax.Array, shape: Shape) -> jax.Array:
    return time


def straight() -> Sampler:
    """The path of integrated gradients.

    Returns:
        A sampler, for `spi(path=...)`.

    Example:
        >>> jtrace.paths.sample(jtrace.paths.straight(), key, steps=3).tolist()
        [0.0, 0.5, 1.0]
    """
    return as_sampler(_straight)


@functools.cache
def _hypergeometric_table() -> np.ndarray:
    from scipy.stats import hypergeom

    draws, hits = np.arange(1, _POPULATION)[:, None], np.arange(_SUCCESSES + 1)
    cdf = hypergeom.pmf(hits, _POPULATION, _SUCCESSES, draws).cumsum(1)
    return np.pad(cdf / cdf[:, -1:], ((0, 0), (1, 0))).astype(np.float32)


def _hypergeometric(parameters: str, key: jax.Array, time: jax.Array, shape: Shape) -> jax.Array:
    table = jnp.asarray(_hypergeometric_table())
    if parameters == "uniform":
        share = jax.random.uniform(key, shape, jnp.float32)
    else:
        share = 0.5 + jax.random.truncated_normal(key, -3, 3, shape, jnp.float32) / 6
    knots = jnp.linspace(0, 1, table.shape[1], dtype=jnp.float32)
    at_time = jax.vmap(lambda cdf: jnp.interp(time, knots, cdf))(table)
    return jnp.take(at_time, (share * len(table)).astype(jnp.int32), mode="clip")


def hypergeometric(parameters: str = "uniform") -> Sampler:
    """For each value, a hypergeometric CDF with a random number of draws, stretched over [0, 1].

    The population is 400, with 100 successes. The paper leaves these numbers open.

    Args:
        parameters: How the number of draws is spread over 1 to 399: "uniform", or "gaussian" with mean 200
            and standard deviation 66.

    Returns:
        A sampler, for `spi(path=...)`.

    Example:
        >>> path = jtrace.paths.hypergeometric("gaussian")
        >>> jtrace.spi(model, x, key=key, path=path, paths=2, steps=4).values.shape
        (16, 16, 3)
    """
    return as_sampler(bind(_hypergeometric, checks.choice("parameters", parameters, ["uniform", "gaussian"])))


@compiled
def _sample(sampler: Sampler, key: jax.Array, steps: int, shape: Shape) -> jax.Array:
    start = jnp.zeros(shape, jnp.float32)
    inner = sampler.advance(key, start, jnp.arange(1, steps - 1, dtype=jnp.int32), steps - 1)
    return jnp.concatenate([start[None], inner, start[None] + 1])


def sample(path: Path, key: jax.Array, steps: int = 30, shape: Shape = ()) -> jax.Array:
    """One path's positions at evenly spaced times from 0 to 1.

    Args:
        path: A sampler, or a function `(key, time, shape)` that gives positions.
        key: A `jax.random.key`, which chooses the path.
        steps: The times, both ends included.
        shape: That of the values which move.

    Returns:
        (steps, *shape) positions between 0 and 1.

    Example:
        >>> jtrace.paths.sample(jtrace.paths.stick_breaking(), key, steps=5, shape=(2,)).shape
        (5, 2)
    """
    return _sample(as_sampler(path).traced(key, tuple(shape)), key, checks.count("steps", steps, 2), tuple(shape))
