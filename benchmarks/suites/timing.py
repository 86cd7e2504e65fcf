"""What the suites share: their models and inputs, and timing one interface."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import common
import jax
import jax.numpy as jnp
from flax import nnx
from speed_page import Row

import jtrace

KEY, TARGET = jax.random.key(0), 1
ON_CPU = jax.default_backend() == "cpu"


def load(name: str, options: argparse.Namespace) -> Any:
    if name == "mlp":
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            jax.vmap(jnp.ravel), nnx.Linear(3072, 256, rngs=rngs), jax.nn.relu, nnx.Linear(256, 10, rngs=rngs)
        )
    if options.random_weights:
        return jtrace.models.create(name, dtype=options.dtype)
    return jtrace.models.load(name, options.dtype)


def photo(size: int) -> jax.Array:
    steps = jtrace.models.Preprocessing(size=(size, size))
    return jnp.asarray(steps.normalize(steps.resize(jtrace.read_image(jtrace.sample_photo()))))


def timed(
    function: Callable[[Any, jax.Array], Any],
    model: Any,
    x: jax.Array,
    interface: str,
    options: argparse.Namespace,
    peer: Callable[[], Any] | None = None,
) -> Row:
    """First and warm seconds for each image, the peak memory beyond the arguments, and the peer's warm seconds."""
    images, start = options.images if interface == "vmap" else 1, time.perf_counter()
    if interface == "eager":
        call = functools.partial(function, model, x)
    else:
        arguments = (
            jtrace.bind(model) if isinstance(model, nnx.Sequential) else model,
            jax.tree.map(lambda leaf: jnp.stack([leaf] * images), x) if images > 1 else x,
        )
        program = jax.jit(jax.vmap(function, (None, 0)) if images > 1 else function).lower(*arguments).compile()
        call = functools.partial(program, *arguments)
    jax.block_until_ready(call())
    first = time.perf_counter() - start
    if peer:
        common.seconds(peer)  # its first call is not a warm one
    warm, *theirs = common.in_turns([call, peer] if peer else [call], options.patience)
    memory = common.memory_rise(call) if interface == "eager" else program.memory_analysis().temp_size_in_bytes
    row = {"interface": interface, "first s": first, "warm s": warm / images, "peak MiB": memory / 2**20}
    return row | {"peer s": theirs[0] if peer else None}
