"""Models from each framework, and the ways in which they go wrong."""

import dataclasses
import functools
import re
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from numpy.testing import assert_allclose, assert_array_equal
from toys import compilations, normal

import jtrace

X = normal(0, 5)


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(2, use_bias=False)(linen.Dropout(0.5, deterministic=not train)(x))


class Equinox(eqx.Module):
    layer: eqx.nn.MLP

    def __call__(self, batch):
        return jax.vmap(self.layer)(batch)


def nnx_model(weights):
    from flax import nnx

    model = nnx.Linear(5, 2, use_bias=False, rngs=nnx.Rngs(0))
    model.kernel[...] = weights
    return model


def equinox_model(weights):
    layer = eqx.nn.MLP(5, 2, 0, 0, use_final_bias=False, key=jax.random.key(0))
    return Equinox(eqx.tree_at(lambda layer: layer.layers[0].weight, layer, jnp.asarray(weights.T)))


class Plain:
    def __init__(self, weights):
        self.weights = weights

    def __call__(self, batch):
        return batch @ self.weights


def apply(weights, batch):
    return batch @ weights


@pytest.mark.parametrize(
    "build",
    [
        nnx_model,
        lambda weights: jtrace.bind(Linen().apply, {"params": {"Dense_0": {"kernel": weights}}}, train=False),
        equinox_model,
        lambda weights: jax.tree_util.Partial(apply, weights),
        lambda weights: functools.partial(apply, weights),
        lambda weights: lambda batch: batch @ weights,
        lambda weights: jax.jit(lambda batch: batch @ weights),
        Plain,
    ],
    ids=["nnx", "linen", "equinox", "Partial", "partial", "closure", "jitted closure", "object"],
)
@pytest.mark.slow
def test_any_framework_works_and_new_weights_do_not_compile(build, key):
    def check(model, weights):
        best, pixels = jtrace.trace(model, X, 1, output="logit"), jtrace.spi(model, X, 1, key=key, paths=2, steps=3)
        assert_array_equal(best.order, np.argsort(X * weights[:, 1]))
        assert_allclose(pixels.values, X * weights[:, 1], atol=1e-5)

    first, second = normal(1, 5, 2), normal(2, 5, 2)
    check(build(first), first)
    model = build(second)
    with compilations() as seen:
        check(model, second)
    assert not seen


def test_a_closure_over_traced_weights():
    def total(weights):
        return jtrace.integrated_gradients(lambda batch: batch @ weights, X, 0, steps=6, batch_size=2).values.sum()

    assert_allclose(jax.jit(jax.grad(total))(normal(1, 5, 2))[:, 0], X, rtol=1e-5)
    orders = jax.vmap(lambda weights: jtrace.trace(lambda batch: batch @ weights, X, 0, output="logit").order)
    assert_array_equal(orders(normal(1, 3, 5, 2)), np.argsort(normal(1, 3, 5, 2)[..., 0] * X))


@pytest.mark.parametrize("layer", ["Dropout", "BatchNorm"])
def test_training_mode_is_refused(layer):
    from flax import nnx

    model = nnx.Sequential(
        getattr(nnx, layer)(0.5 if layer == "Dropout" else 5, rngs=nnx.Rngs(0)), nnx_model(normal(1, 5, 2))
    )
    for form in (model, model.__call__, lambda batch: model(batch)):
        model.eval()
        assert_allclose(jtrace.gradient(form, X, 0).values, normal(1, 5, 2)[:, 0], rtol=1e-4)
        model.train()
        for call in (jtrace.gradient, jtrace.trace, functools.partial(jtrace.deletion, explanation=X)):
            with pytest.raises(ValueError, match=r"model\.eval\(\)"):
                call(form, X, target=0)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="asks for more memory than any machine has")
def test_running_out_of_memory_names_batch_size():
    def greedy(batch):
        return batch + jnp.sort(batch[0, 0] * jax.lax.iota(jnp.float32, 2**47))[7]

    with pytest.raises(MemoryError, match="batch_size"):
        jax.block_until_ready(jtrace.occlusion(greedy, X, 0, batch_size=2))


def test_importing_is_light():
    script = """
import sys, jtrace
import jtrace.cli
assert "jax" not in sys.modules
jtrace.trace, jtrace.spi, jtrace.deletion
assert not {"flax", "datasets", "matplotlib", "pandas"} & sys.modules.keys()
jtrace.evaluate
assert "flax" not in sys.modules
import jax
jax.config.update("jax_num_cpu_devices", 2)  # raises once a backend has started
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_dataclass_models_with_like_fields_do_not_share_a_compilation():
    def scaling(sign):
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Model:
            weights: jax.Array

            def __call__(self, batch):
                return sign * batch @ self.weights

        return Model(np.ones((5, 1), "f"))

    assert [jtrace.gradient(scaling(sign), X).values[0] for sign in (1, -1)] == [1, -1]


@pytest.mark.parametrize("space", [(9,), (6, 7)])
def test_convolutions_of_any_layout_keep_their_values_and_get_the_cpus_fast_one(space):
    rank = len(space)

    def network(kernel, batch):  # channels first, as Equinox has them
        convolve = functools.partial(
            jax.lax.conv_general_dilated, window_strides=(2,) * rank, padding="SAME", feature_group_count=2
        )
        return jnp.tanh(jax.checkpoint(jax.jit(convolve))(jnp.moveaxis(batch, -1, 1), kernel)).reshape(len(batch), -1)

    def explain(kernel):
        model = jtrace.bind(network, kernel)
        return jtrace.integrated_gradients(model, x, 1, steps=3, rule="trapezoid", batch_size=2).values

    def truth(kernel):
        slope = jax.grad(lambda x: network(kernel, x[None])[0, 1])
        return x * (slope(0 * x) + 2 * slope(x / 2) + slope(x)) / 4

    x, kernel = normal(0, *space, 4), normal(1, 6, 2, *(3, 2)[:rank]) / 3
    program = jax.jit(explain).lower(kernel).compile()
    assert_allclose(program(kernel), truth(kernel), atol=1e-5)
    ours, theirs = (jax.jit(jax.grad(lambda k, f=f: (f(k) ** 2).sum()))(kernel) for f in (explain, truth))
    assert_allclose(ours, theirs, atol=1e-5)
    if jax.default_backend() == "cpu" and rank == 2:
        assert set(re.findall(r"dim_labels=([\w>-]+)", program.as_text())) == {"b01f_01io->b01f"}
