"""TRACE and SPI against the papers' algorithms."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import common
import peers
from speed_page import Row

import jtrace
from jtrace.cli.settings import QUICK_SPI
from suites.timing import KEY, ON_CPU, load, photo

_SLICES = 3
_TYPICAL_ROWS = 128  # `torch.compile` tunes for the first batch that it sees
_ITERATIONS, _PATHS = 5000, 30  # the papers'
_SPI = {
    "quick look": QUICK_SPI,
    "marginal, 300 gradients": {"estimator": "marginal", "paths": 10},
    "30 x 30": {},
}


class Headline:
    """One network and the bundled photo, in JAX and in PyTorch."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.model, self.x, self.patience = load(options.model, options), photo(224), options.patience
        self.target = int(jtrace.gradient(self.model, self.x).target)
        self.plain, self.tensor = peers.network(options.model, not options.random_weights), peers.tensor(self.x)
        self.tuned = peers.tuned(self.plain, self.tensor, options.dtype)

    def _search(self, grid: int, budget: int) -> Callable[[], Any]:
        return functools.partial(jtrace.trace, self.model, self.x, self.target, features=grid, budget=budget)

    def _spi(self, name: str) -> Callable[[], Any]:
        return functools.partial(jtrace.spi, self.model, self.x, self.target, key=KEY, **_SPI[name])

    def _compile_peer(self) -> None:
        for gradients in (False, True):
            peers.bare(self.tuned, self.tensor, _TYPICAL_ROWS, gradients)

    def first_calls(self, grid: int, budget: int) -> list[Callable[[], Any]]:
        """Calls that compile what the rows will time. They can run side by side."""
        return [self._compile_peer, self._search(grid, budget), *map(self._spi, _SPI)]

    def _annealing(self, grid: int, tune: bool) -> float:
        """The appendix's iterations, from the time of a slice's evaluations. A swap changes a third of the prefixes."""
        peer = self.tuned if tune else self.plain
        rows = peers.best_batch(peer, self.tensor, gradients=False)
        run = functools.partial(peers.anneal, peer, self.tensor, self.target, grid=grid, changed_only=tune, batch=rows)

        def seconds_each() -> float:
            start = time.perf_counter()
            _, asked = run(iterations=max((100 if ON_CPU else 300 * 49) // grid**2, 1))
            return (time.perf_counter() - start) / asked

        _, *warm = (seconds_each() for _ in range(1 + _SLICES))  # each slice meets the first one's shapes
        return statistics.median(warm) * _ITERATIONS * 2 * ((grid**2 + 1) / 3 if tune else grid**2)

    def annealing_seconds(self, grid: int) -> dict[str, float]:
        return {"annealing, tuned": self._annealing(grid, True), "annealing, plain": self._annealing(grid, False)}

    def trace_rows(self, grid: int, budgets: list[int], theirs: dict[str, float]) -> Iterator[Row]:
        for budget in budgets:
            warm = common.first_and_warm(self._search(grid, budget), self.patience)[1]
            yield from against(f"TRACE {grid}x{grid}, budget {budget:,}", warm, theirs)

    def _peer_spi(self, function: Any, *arguments: Any) -> float:
        paths = 1 if ON_CPU else _PATHS
        call = functools.partial(function, *arguments, target=self.target, paths=paths)
        times = [common.seconds(lambda: peers.finish(call())) for _ in range(1 + _SLICES)]
        return statistics.median(times[1:]) * _PATHS / paths

    def spi_rows(self) -> Iterator[Row]:
        tuned = functools.partial(peers.tuned_spi, batch=peers.best_batch(self.tuned, self.tensor, gradients=True))
        theirs = {
            "SPI, tuned": self._peer_spi(tuned, self.tuned, self.tensor),
            "the appendix's SPI": self._peer_spi(peers.listed_spi, self.plain, self.tensor),
        }
        for name in _SPI:
            yield from against(f"SPI {name}", common.first_and_warm(self._spi(name), self.patience)[1], theirs)


def against(work: str, warm: float, theirs: dict[str, float]) -> Iterator[Row]:
    for peer, seconds in theirs.items():
        yield {"work": work, "warm s": warm, "peer": peer, "peer s": seconds}


def headline(options: argparse.Namespace) -> Iterator[Row]:
    suite, wanted = Headline(options), options.only or ["trace", "spi"]
    for grid in options.grids if "trace" in wanted else ():
        budgets = [budget * grid**2 // 49 for budget in options.headline_budgets]
        yield from suite.trace_rows(grid, budgets, suite.annealing_seconds(grid))
    if "spi" in wanted:
        yield from suite.spi_rows()
