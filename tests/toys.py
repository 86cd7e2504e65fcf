"""Small models with weights that tests can also read in NumPy."""

import contextlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jtrace

SHAPE = (8, 10, 3)
SMALL = Path(__file__).parent / "data" / "small"


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _mlp(weights, batch):
    return jnp.tanh(batch.reshape(len(batch), -1) @ weights[0]) @ weights[1]


def mlp(shape=SHAPE, seed=0, classes=4):
    size = int(np.prod(shape))
    return jtrace.bind(_mlp, [normal(seed, size, 16) / np.float32(size**0.5), normal(seed + 1, 16, classes)])


def _linear(weights, batch):
    return jnp.tensordot(batch, weights, weights.ndim)[:, None]


def linear(weights):
    """One logit: the sum of the input times `weights`."""
    return jtrace.bind(_linear, np.asarray(weights, np.float32))


def convnet_weights(seed=0):
    shapes = {"first": (3, 3, 3, 4), "second": (3, 3, 4, 5), "head": (5, 4)}
    return {
        name: {"kernel": normal(seed + i, *shape) / 3, "bias": normal(seed + 9 - i, shape[-1]) / 3}
        for i, (name, shape) in enumerate(shapes.items())
    }


def convolve(layer, x, stride=1):
    y = jax.lax.conv_general_dilated(
        x, layer["kernel"], (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return y + layer["bias"][None, None, None]


def _convnet(weights, x, tap=jtrace.no_tap):
    for name, stride in (("first", 1), ("second", 2)):
        x = tap(name, convolve(weights[name], x, stride), jax.nn.relu, bias=weights[name]["bias"])
    head = weights["head"]
    return tap("head", x.mean((1, 2)) @ head["kernel"] + head["bias"][None], bias=head["bias"])


def convnet(seed=0):
    """Two ReLU convolutions and a dense head, all tapped."""
    return jtrace.bind(_convnet, convnet_weights(seed))


@contextlib.contextmanager
def compilations():
    """Collects one entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def scratch_bytes(function, *args):
    """The working memory of a compiled call."""
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def relative_error(value, truth):
    return np.linalg.norm(np.float32(value) - truth) / np.linalg.norm(truth)
