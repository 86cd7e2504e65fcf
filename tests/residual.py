"""A small residual network with batch norm and max pooling, whose PyTorch twin is in data/make_baseline_outputs.py."""

import jax
import numpy as np
from toys import normal

SHAPE = (12, 12, 3)
X, REFERENCE = normal(7, *SHAPE), 0.3 * normal(8, *SHAPE)
VALUES = normal(9, *SHAPE)
REGION = np.pad(np.ones((5, 6), bool), ((1, 6), (2, 4)))
WEIGHTS = {
    name: {"kernel": normal(seed, 3, 3, inputs, 4) / 4, "scale": normal(seed + 1, 4), "shift": normal(seed + 2, 4) / 3}
    for name, seed, inputs in [("stem", 10, 3), ("inner", 20, 4), ("outer", 30, 4)]
} | {"head": {"kernel": normal(40, 4, 3), "bias": normal(41, 3) / 3}}


def layer(name, x):
    numbers = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, WEIGHTS[name]["kernel"], (1, 1), "SAME", dimension_numbers=numbers)
    return y * WEIGHTS[name]["scale"][None, None, None] + WEIGHTS[name]["shift"][None, None, None]


def model(x):
    x = jax.nn.relu(layer("stem", x))
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = jax.nn.relu(x + layer("outer", jax.numpy.tanh(layer("inner", x))))
    return x.mean((1, 2)) @ WEIGHTS["head"]["kernel"] + WEIGHTS["head"]["bias"][None]
