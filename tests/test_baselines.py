"""The baselines and the reviewers' metrics, against brute force, closed forms, Captum, Zennit and Quantus."""

import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from residual import REFERENCE, REGION, VALUES, X, model
from scipy import ndimage, sparse
from toys import SMALL, linear, mlp, normal, relative_error, scratch_bytes

import jtrace
from jtrace.inputs.imputation import interpolate

PEERS = np.load(Path(__file__).parent / "data" / "baseline_outputs.npz")


@pytest.mark.parametrize(
    ("method", "samples", "tolerance"), [("shapley", 64, 1e-5), ("shapley", 63, 0.3), ("kernel_shap", 62, 0.3)]
)
def test_shapley_values_equal_brute_force(method, samples, tolerance, key):
    network, x = mlp((6,)), 2 * normal(0, 6)
    orders = np.array(list(itertools.permutations(range(6))))
    kept = np.argsort(orders)[:, None] < np.arange(7)[None, :, None]
    gains = np.diff(np.asarray(network((kept * x).reshape(-1, 6)))[:, 1].reshape(-1, 7))
    truth = np.take_along_axis(gains, np.argsort(orders), 1).mean(0)
    values = jtrace.METHODS[method](network, x, 1, key=key, samples=samples).values
    assert relative_error(values, truth) < tolerance
    assert_allclose(values.sum(), truth.sum(), atol=1e-5)


@pytest.mark.parametrize("name", ["shapley", "kernel_shap", "lime"])
def test_sampled_methods_agree_with_captum(name, key):
    """Captum repeats a patch's value at each of its 27 inputs."""
    values = jtrace.METHODS[name](model, X, 1, key=key, features=4, samples=40_000).values
    assert relative_error(9 * values, PEERS[name][..., 0]) < 0.04


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("deep_lift", functools.partial(jtrace.deep_lift, reference=REFERENCE)),
        ("lrp_composite", jtrace.lrp),
        ("lrp_epsilon", functools.partial(jtrace.lrp, rule="epsilon", epsilon=0.1)),
    ],
)
def test_backward_rules_agree_with_captum_and_zennit(name, method):
    assert relative_error(method(model, X, 1).values, PEERS[name]) < 1e-3


@pytest.mark.parametrize("output", ["logit", "probability"])
def test_deep_lift_is_complete_through_gates_norms_and_attention(output):
    def network(x):
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 1), (1, 1, 1), "SAME")  # windows that overlap
        gated = jax.nn.silu(x) * jax.nn.leaky_relu(x[:, ::-1])
        tokens = jax.lax.scan(lambda y, _: (jax.nn.standardize(y) @ normal(0, 4, 4), None), gated, length=2)[0]
        return (jax.nn.softmax(tokens @ tokens.mT / 4) @ tokens).max(1)

    x, reference = normal(1, 5, 4), normal(2, 5, 4)
    result = jtrace.deep_lift(network, x, 2, reference=reference, output=output)
    ends = network(np.stack([reference, x]))
    change = np.diff(np.asarray(jax.nn.softmax(ends) if output == "probability" else ends)[:, 2])[0]
    assert_allclose([result.values.sum(), result.gap], [change, 0], atol=1e-4)
    with pytest.raises(ValueError, match="lrp has no rule for a product"):
        jtrace.lrp(network, x)
    with pytest.raises(ValueError, match="no rule for the operation sort"):
        jtrace.deep_lift(lambda batch: jnp.sort(batch[:, 0]), x)


def test_lrps_composite_conserves_relevance_after_a_normalisation():
    first, second = normal(0, 3, 3, 4), normal(1, 3, 4, 2)

    def network(x):
        convolve = functools.partial(
            jax.lax.conv_general_dilated, window_strides=[1], padding="SAME", dimension_numbers=("NHC", "HIO", "NHC")
        )
        return convolve(jnp.tanh(convolve((x - 1) / 3, first)), second).mean(1)

    x = normal(2, 9, 3)
    assert_allclose(jtrace.lrp(network, x, 0).values.sum(), network(x[None])[0, 0], rtol=1e-3)


def test_attention_rollout_multiplies_the_layers_attention():
    vit, x, inputs = jtrace.models.load(SMALL / "vit"), normal(0, 32, 32, 3), {}
    vit(x[None], tap=lambda name, value: inputs.setdefault(name, value))
    flow = np.eye(17)
    for number, block in enumerate(vit.blocks):
        queries, keys, _ = (
            np.asarray(block.attn.qkv(inputs[f"blocks.{number}.norm1"])).reshape(17, 3, 2, 8).swapaxes(0, 1)
        )
        attention = jax.nn.softmax(np.einsum("qhd,khd->hqk", queries, keys) / 8**0.5).mean(0)
        flow = (attention + np.eye(17)) / 2 @ flow
    truth = jax.image.resize(flow[0, 1:].reshape(4, 4), (32, 32), "linear")
    assert_allclose(jtrace.attention_rollout(vit, x).values, truth, atol=1e-5)
    with pytest.raises(ValueError, match="no layers of self-attention"):
        jtrace.attention_rollout(model, X)


def test_imputation_solves_roads_equations():
    image, weights = normal(0, 45, 70, 2), np.array([[1, 2, 1], [2, 0, 2], [1, 2, 1]]) / 12
    down, across = (sparse.diags([1.0, 2.0, 1.0], [-1, 0, 1], (side, side)) for side in image.shape[:2])
    ties = (sparse.kron(down, across) - 4 * sparse.eye(45 * 70)).tocsr() / 12
    system = sparse.diags(ndimage.convolve(np.ones((45, 70)), weights, mode="constant").ravel()).tocsr() - ties
    blobs = ndimage.gaussian_filter(normal(1, 45, 70), 6)
    for kept in (normal(2, 45, 70) > 0, blobs > np.quantile(blobs, 0.8), np.pad([[True]], ((3, 41), (0, 69)))):
        truth, gone = image.reshape(-1, 2).copy(), ~kept.ravel()
        truth[gone] = sparse.linalg.spsolve(system[gone][:, gone], ties[gone][:, ~gone] @ truth[~gone])
        assert np.abs(jax.jit(interpolate)(image, kept) - truth.reshape(image.shape)).max() < 5e-3


@pytest.mark.slow
def test_road_agrees_with_quantus_and_trace_runs_under_it(key):
    assert_allclose(jtrace.road(model, X, VALUES, 1, steps=4, noise=0).scores[1:-1], PEERS["road"], rtol=1e-3)
    best = jtrace.trace(model, X, 1, features=2, reference=jtrace.references.impute(key=key))
    curve = jtrace.road(model, X, best, key=key, steps=4)
    assert_allclose(curve.scores, best.morf, atol=1e-5)
    hits = jtrace.road(model, X, best, int(model(X[None]).argmax()), steps=4, output="accuracy").scores
    assert hits[0] == 1 and set(hits.tolist()) <= {0, 1}


@pytest.mark.slow
def test_sampled_metrics_agree_with_captum_and_quantus(key):
    gradient = jtrace.gradient(model, X, 1).values
    for rescale in (False, True):
        score = jtrace.infidelity(model, X, 2 * gradient, 1, key=key, samples=20_000, rescale=rescale)
        assert_allclose(score, PEERS[f"infidelity_{rescale}"], rtol=0.06)
    each_value = {"features": np.arange(X.size).reshape(X.shape), "samples": 5000, "output": "logit"}
    score = jtrace.faithfulness_correlation(model, X, X * gradient, 1, key=key, **each_value)
    assert_allclose(score, PEERS["faithfulness"], atol=0.04)
    move = jax.vmap(lambda key: jtrace.sensitivity(jtrace.input_x_gradient, model, X, 1, key=key, radius=0.2))
    assert_allclose(jax.jit(move)(jax.random.split(key, 100)).mean(), PEERS["sensitivity"].mean(), rtol=0.04)


def test_a_perfect_explanation_and_a_blank_one(key):
    weights, x = normal(0, 20), normal(1, 20)
    removal = functools.partial(jtrace.infidelity, linear(weights), x, key=key, perturbation="removal")
    assert removal(1e-25 * weights * x) < 1e-4 < removal(weights)
    assert jtrace.faithfulness_correlation(linear(weights), x, np.ones(20), key=key) == 0


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_metrics_without_a_model_agree_with_quantus(wrap):
    assert_allclose(wrap(jtrace.sparseness)(VALUES), PEERS["sparseness"], rtol=1e-4)
    assert_allclose(wrap(jtrace.mass_inside)(VALUES, REGION), PEERS["mass_inside"], rtol=1e-4)
    point = wrap(jtrace.pointing_game)
    assert point(VALUES, REGION) == PEERS["pointing_game"] == 1 - point(VALUES, ~REGION)
    assert_allclose(point(np.ones((12, 12)), REGION), REGION.mean())
    assert np.isnan(point(VALUES, np.zeros((12, 12))))
    with pytest.raises(ValueError, match=r"mask has shape \(3, 12\)"):
        point(VALUES, REGION[:3])


@pytest.mark.parametrize("name", ["shapley", "kernel_shap", "lime", "infidelity", "faithfulness_correlation"])
@pytest.mark.slow
def test_memory_does_not_grow_with_samples(name, key):
    def run(samples, network, x):
        given = (x,) if name in jtrace.METRICS else ()
        return getattr(jtrace, name)(network, x, *given, 0, key=key, batch_size=4, samples=samples)

    small, large = (scratch_bytes(functools.partial(run, n), mlp(X.shape), X) for n in (203, 200_003))
    assert large < 1.1 * small
