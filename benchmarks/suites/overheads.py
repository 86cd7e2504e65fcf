"""What jtrace adds to the model's own time: in solvers, in SPI, and in tracing."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import common
import jax
import jax.numpy as jnp
from flax import nnx
from plain_resnet import ResNet18
from speed_page import Row

import jtrace
from jtrace.graph.passes.optimize import optimize
from jtrace.graph.program import Program
from jtrace.graph.tracing import trace_model
from jtrace.scoring.batch_size import batch_limit
from suites.timing import KEY, TARGET, load, photo, timed


def solvers(options: argparse.Namespace) -> Iterator[Row]:
    model, x = load(options.model, options), photo(options.sizes[0])
    batch = jnp.stack([x] * batch_limit(None, trace_model(model, x), x))
    forward = functools.partial(jax.jit(Program.__call__), optimize(trace_model(model, x)), batch)
    for name, solver in {"default": None, **jtrace.search.SOLVERS}.items():
        if options.only and name not in options.only:
            continue
        settings = {
            "solver": solver and solver(),
            "features": (3, 3) if name == "exact" else 7,
            "key": KEY,
            "budget": options.budget,
        }
        results = []
        first, warm = common.first_and_warm(
            lambda s=settings, r=results: r.append(int(jtrace.trace(model, x, **s).evaluations)), 0
        )
        rate = results[0] / warm
        # Measured beside each solver, since a shared machine's speed drifts.
        bare = len(batch) / common.first_and_warm(forward, options.patience)[1]
        yield {
            "work": name,
            "model": options.model,
            "pixels": len(x),
            "evaluations": results[0],
            "first s": first,
            "warm s": warm,
            "evaluations/s": rate,
            "of the bare rate": rate / bare,
        }


def overhead(options: argparse.Namespace) -> Iterator[Row]:
    x, rngs = photo(224), nnx.Rngs(0)
    layers = [
        (nnx.Conv(a, b, (3, 3), 2, rngs=rngs), jax.nn.relu, nnx.Conv(b, b, (3, 3), rngs=rngs), jax.nn.relu)
        for a, b in [(3, 32), (32, 64), (64, 128)]
    ]
    convnet = nnx.Sequential(*itertools.chain(*layers), functools.partial(jnp.mean, axis=(1, 2)))
    bundled = load(options.model, options)
    batch = jnp.stack([x] * batch_limit(None, trace_model(bundled, x), x, gradients=True))
    paths, gradient = max(len(batch) // 4, 2), jax.jit(jax.grad(lambda batch, model: model(batch)[:, TARGET].sum()))
    spi = functools.partial(jtrace.spi, target=TARGET, key=KEY, paths=paths, steps=26)
    for name, model in {options.model: bundled, "a user's Flax network": convnet}.items():
        bare = functools.partial(gradient, batch, optimize(trace_model(model, x)))
        for interface in ("eager", "jit"):
            row = timed(spi, model, x, interface, options, bare)
            each, each_bare = row["warm s"] / (24 * paths + 2), row.pop("peer s") / len(batch)
            yield {"model": name, **row, "warm s": each, "bare s": each_bare, "cost": each / each_bare}


def own(options: argparse.Namespace) -> Iterator[Row]:
    def compare(work: str, method: Any, models: dict[str, Any], x: jax.Array) -> Iterator[Row]:
        calls = [functools.partial(method, model, x, TARGET) for model in models.values()]
        for call in calls:
            common.seconds(call)
        times = common.in_turns(calls, options.patience)
        for name, seconds in zip(models, times, strict=True):
            yield {"work": work, "model": name, "warm ms": 1000 * seconds, "of the first's time": seconds / times[0]}

    bundled = jtrace.models.create("resnet18")
    resnets = {"bundled": bundled, "in a function": lambda batch: bundled(batch), "plain NNX": ResNet18(nnx.Rngs(0))}
    # The exact solver scores the same masks for every model.
    search = functools.partial(jtrace.trace, features=3, solver=jtrace.search.exact())
    yield from compare("trace, 512 masks", search, resnets, photo(224))
    yield from compare(
        "spi, 66 gradients", functools.partial(jtrace.spi, key=KEY, paths=4, steps=18), resnets, photo(224)
    )

    mlp, x = load("mlp", options), photo(32)
    forms = {"prepared": jtrace.prepare(mlp, x), "Flax's layers alone": mlp, "in a function": lambda batch: mlp(batch)}
    yield from compare("gradient, small MLP", jtrace.gradient, forms, x)
