"""A table model explained by column, then trained not to use a leaked column, by `grad` through `spi`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jtrace

COLUMNS = ["income", "debt", "age", "noise", "leak"]
LEAK = COLUMNS.index("leak")

random = np.random.default_rng(0)
rows = random.standard_normal((256, len(COLUMNS)), np.float32)
labels = (rows[:, 0] - rows[:, 1] + 0.3 * rows[:, 2] > 0).astype(np.int32)
rows[:, LEAK] = 4 * labels - 2


def loss(model, strength, key):
    def explain(row, label, key):
        return jtrace.spi(model, row, label, key=key, paths=2, steps=6).values

    values = jax.vmap(explain)(rows[:32], labels[:32], jax.random.split(key, 32))
    error = optax.softmax_cross_entropy_with_integer_labels(model(rows), labels).mean()
    return error + strength * jnp.mean(values[:, LEAK] ** 2)


@nnx.jit
def train(model, optimizer, strength, key):
    optimizer.update(model, nnx.grad(loss)(model, strength, key))


adam = optax.adam(0.02)
for strength in (0.0, 30.0):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(len(COLUMNS), 16, rngs=rngs), jnp.tanh, nnx.Linear(16, 2, rngs=rngs))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    for step in range(200):
        train(model, optimizer, strength, jax.random.key(step))

    ranks = jax.vmap(lambda row, model=model: jtrace.trace(model, row).values)(rows).mean(0)
    print(f"Penalty {strength:g}: most important first,", ", ".join(COLUMNS[i] for i in np.argsort(-ranks)))
