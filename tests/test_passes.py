"""Passes change a model's speed and its rounding, and nothing else. The truth is the model as JAX runs it."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import random_network
from numpy.testing import assert_allclose, assert_array_equal
from toys import normal, relative_error

import jtrace
from jtrace.core import backend
from jtrace.graph.kernels import stem, windows, winograd
from jtrace.graph.operations import CONVOLUTION
from jtrace.graph.passes.optimize import optimize
from jtrace.graph.tracing import trace_model
from jtrace.inputs.features import from_lines
from jtrace.scoring.masks import make_masker, with_table

SEEDS = range(int(os.environ.get("JTRACE_TEST_NETWORKS", 10)))
NHWC = ("NHWC", "HWIO", "NHWC")


def logits_and_gradients(run, weights, batch):
    """In one flat array each: the logits, and the gradients of the inputs and of the weights."""
    logits, backward = jax.vjp(run, weights, batch)
    of_weights, of_batch = backward(jnp.cos(logits))
    return logits, of_batch, jnp.concatenate([one.ravel() for one in of_weights])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_networks_keep_their_logits_and_gradients(seed, monkeypatch):
    network, weights, shape = random_network(seed)
    monkeypatch.setattr(backend, "on_cpu", lambda: seed % 4 < 3)

    def optimized(weights, batch):
        return optimize(trace_model(jtrace.bind(network, weights), batch[0]), many_batches=seed % 3 > 0)(batch)

    results = (
        jax.jit(functools.partial(logits_and_gradients, run))(weights, normal(seed, 3, *shape))
        for run in (optimized, network)
    )
    for ours, truth, tolerance in zip(*results, (1e-4, 2e-3, 2e-3), strict=True):
        assert relative_error(ours, truth) < tolerance


@pytest.mark.slow
def test_random_networks_keep_their_scores_with_a_table():
    tables = 0
    for seed in SEEDS:
        network, weights, shape = random_network(seed)
        x, reference = normal(1, *shape), normal(2, *shape)
        patches = from_lines([np.arange(side) * (8, 3, 2)[len(shape) - 2] // side for side in shape[:-1]])
        masker = with_table(make_masker(jtrace.bind(network, weights), x, 1, "logit", reference, patches, 64), 10_000)
        if masker.table is not None:
            tables += 1
            keep = np.random.default_rng(seed).random((6, patches.size)) < 0.5
            truth = jax.jit(network)(weights, np.where(keep[:, patches.ids, None], x, reference))[:, 1]
            assert_allclose(masker(keep), truth, atol=1e-4 * (1 + np.abs(truth).max()), err_msg=f"seed {seed}")
    assert tables >= len(SEEDS) / 3


@pytest.mark.parametrize(("on_cpu", "dtype", "tolerance"), [(True, "float32", 0.01), (False, "float16", 0.15)])
@pytest.mark.slow
def test_a_resnet_is_folded_whole_for_each_backend(small_resnet, monkeypatch, on_cpu, dtype, tolerance):
    exact, batch = jtrace.models.load(small_resnet), normal(0, 2, 37, 50, 3)
    monkeypatch.setattr(backend, "on_cpu", lambda: on_cpu)
    program = optimize(trace_model(jtrace.models.load(small_resnet, dtype), batch[0]))
    convolutions = [node for node in program.graph.nodes if node.op.name == CONVOLUTION]
    assert not {"mul", "sub", "rsqrt"} & {node.op.name for node in program.graph.nodes}
    assert sum(node.op.batched for node in convolutions) == (20 if on_cpu else 1)
    assert {node.outputs[0].dtype.name for node in convolutions} == {dtype}
    slope = jax.jit(jax.grad(lambda batch, model: model(batch)[:, 0].sum()))
    assert relative_error(slope(batch, program), slope(batch, exact)) < tolerance


@pytest.mark.parametrize(
    ("form", "shape", "size", "stride", "padding"),
    [
        ("winograd", (2, 9, 6), (3, 3), 1, ((1, 1), (1, 1))),
        ("winograd", (1, 33, 30), (3, 3), 1, ((0, 0), (0, 2))),
        ("product", (2, 7, 8), (3, 3), 2, ((1, 1), (0, 1))),
        ("product", (1, 3, 2), (1, 7), 1, ((0, 0), (3, 3))),
        ("product", (1, 1, 5), (1, 1), 2, ((0, 0), (0, 0))),
        ("cpu stem", (2, 13, 10), (7, 7), 2, ((3, 3), (2, 3))),
        ("stem", (2, 13, 10), (7, 7), 2, ((3, 3), (2, 3))),
    ],
)
def test_each_form_of_convolution_differentiates_as_xlas_does(form, shape, size, stride, padding):
    ours = {
        "winograd": lambda x, kernel: winograd.convolve(x, winograd.transform_kernel(kernel), padding),
        "product": lambda x, kernel: windows.convolve(x, kernel, (stride, stride), padding),
        "cpu stem": lambda x, kernel: stem.on_cpu(x, kernel, padding),
        "stem": lambda x, kernel: stem.over_blocks(x, kernel, padding, 4),
    }[form]

    def xlas(x, kernel):
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, NHWC)

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(convolve, *inputs):
        gradient = jax.grad(lambda *inputs: (convolve(*inputs) ** 2).sum(), (0, 1))
        return jax.jvp(convolve, inputs, jax.tree.map(jnp.cos, inputs)), gradient(*inputs)

    inputs = normal(0, *shape, 4), normal(1, *size, 4, 5)
    for got, truth in zip(*(jax.tree.leaves(derivatives(f, *inputs)) for f in (ours, xlas)), strict=True):
        assert relative_error(got, truth) < 1e-5


@pytest.mark.parametrize(("size", "stride", "edge"), [(3, 2, 0), (3, 2, 1), (2, 2, 0), (3, 1, 1)])
def test_max_pooling_keeps_ties_and_nan(size, stride, edge):
    window = (1, size, size, 1), (1, stride, stride, 1), ((0, 0), (edge, edge), (edge, edge), (0, 0))
    forms = lambda x: windows.pool(x, True, *window), lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, *window)
    x = normal(0, 2, 9, 12, 4).round()  # with ties, whose gradient goes to the first
    (ours, back), (theirs, their_back) = (jax.vjp(form, x) for form in forms)
    assert_array_equal(ours, theirs)
    assert_allclose(back(ours)[0], their_back(ours)[0], atol=1e-5)
    x[0, 3, 5] = np.nan
    assert np.isnan(forms[0](x)[0, 3 // stride, 5 // stride]).all()


@pytest.mark.parametrize(
    ("size", "stride", "channels", "groups", "padding"),
    [(5, 1, 6, 6, [(4, 1), (0, 2)]), (3, 1, 64, 16, [(1, 1), (2, 0)]), (3, 1, 128, 2, "SAME"), (4, 4, 3, 1, "VALID")],
)
def test_depthwise_grouped_and_tiling_convolutions(size, stride, channels, groups, padding, monkeypatch):
    monkeypatch.setattr(backend, "on_cpu", lambda: True)  # only a CPU gets these forms

    def network(weights, x):
        y = jax.lax.conv_general_dilated(x, weights[0], (stride, stride), padding, None, None, NHWC, groups)
        return y.reshape(len(x), -1)

    def optimized(weights, batch):
        program = optimize(trace_model(jtrace.bind(network, weights), batch[0]))
        assert any(node.op.batched for node in program.graph.nodes)
        return program(batch)

    arguments = [normal(0, size, size, channels // groups, channels) / 9], normal(1, 2, 9, 11, channels)
    results = (jax.jit(functools.partial(logits_and_gradients, run))(*arguments) for run in (optimized, network))
    for ours, truth in zip(*results, strict=True):
        assert relative_error(ours, truth) < 1e-4
