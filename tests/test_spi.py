import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from toys import SHAPE, linear, mlp, normal, relative_error, scratch_bytes

import jtrace
from jtrace import paths
from jtrace.paths import beta

X = normal(7, *SHAPE)
ESTIMATORS = ["paths", "marginal"]
relu = jax.nn.relu


def separable(v):
    return 5 * v[:, :1] + v[:, 1:2] ** 2 + jnp.sin(v[:, 2:])


def product(v):
    return v[:, :1] ** 2 * v[:, 1:]


@pytest.mark.parametrize(
    "model", [lambda v: relu(relu(v[:, :1]) - 1 - relu(v[:, 1:])), lambda v: relu(relu(v[:, :1] - 1) - relu(v[:, 1:]))]
)
def test_integrated_gradients_do_not_depend_on_the_implementation(model):
    assert_allclose(jtrace.integrated_gradients(model, np.float32([3, 1])).values, [1.5, -0.5], atol=1e-5)


def test_a_separable_function(key):
    settings = {"x": np.float32([1, 2, 3]), "reference": np.float32([0.5, 1, 1]), "key": key}
    for steps in (50, 5000):
        straight = jtrace.integrated_gradients(separable, **settings, steps=steps)
        assert_allclose([*straight.values, straight.gap], [2.5, 3, -0.70035, 0], atol=2e-5)
    result = jtrace.spi(separable, **settings)
    assert_allclose(result.values[:2], [2.5, 3], atol=1e-5)
    assert_allclose(result.values[2], -0.694, atol=0.005)
    assert_allclose(result.gap, result.values[2] + 0.70035, atol=1e-4)
    marginal = jtrace.spi(separable, **settings, estimator="marginal", paths=2000)
    assert_allclose(marginal.values, [2.5, 3, -0.70035], atol=0.015)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_product_splits_by_beta_moments(estimator, key):
    for alpha in (1, 10):
        result = jtrace.spi(
            product, np.ones(2, "f"), key=key, alpha=alpha, paths=20_000, estimator=estimator, batch_size=60_000
        )
        assert_allclose(result.values[1], 1 / 3 + 1 / (6 * (alpha + 1)), atol=0.004)


@pytest.mark.parametrize(("a", "b"), [(0.34, 9.6), (9.6, 0.34), (5, 5), (3e-4, 5e-3), (1e4, 3e5), (1e7, 1e7)])
def test_beta_quantiles_match_scipy(a, b):
    levels = np.linspace(1e-4, 1 - 1e-4, 5001, dtype=np.float32)
    tables = jax.jit(jax.vmap(beta.table))(jnp.float32([1, a]), jnp.float32([1, b]))
    uniform, values = np.float64(jax.jit(beta.quantiles)(tables, np.stack([levels, levels])))
    assert_allclose(uniform, levels, atol=5e-4)
    resolved = (values > 1e-9) & (values < 1 - 1e-5)
    assert_allclose(stats.beta.cdf(values, a, b)[resolved], levels[resolved], atol=5e-4)
    assert_allclose(values.mean(), a / (a + b), rtol=1e-3)


@pytest.mark.parametrize("alpha", [0.3, 10])
def test_paths_are_distributed_as_literal_sticks(alpha, key):
    random, count, times = np.random.default_rng(0), 6000, np.linspace(0, 1, 9)
    shares = random.beta(1, alpha, (300, count))
    sticks = shares * np.cumprod(np.vstack([np.ones(count), 1 - shares[:-1]]), 0)
    places = random.uniform(size=sticks.shape)
    literal = np.array([(sticks * (places < time)).sum(0) for time in times])
    ours = np.float64(paths.sample(paths.stick_breaking(alpha), key, 9, (count,)))
    assert (ours[0] == 0).all() and (ours[-1] == 1).all() and (np.diff(ours, axis=0) >= 0).all()
    for statistic in (
        lambda f: f[2],
        lambda f: f[6] - f[3],
        lambda f: f[2] * (1 - f[5]),
        lambda f: np.diff(f, axis=0).max(0),
    ):
        assert stats.ks_2samp(*(statistic(f).round(4) for f in (ours, literal))).pvalue > 0.005
    assert stats.kstest(ours[4], stats.beta(alpha / 2, alpha / 2).cdf).statistic < 0.05


def test_a_base_distribution_is_the_mean_path(key):
    def late(time):
        return jnp.clip(2 * time - 0.5, 0, 1) ** 2

    sampled = paths.sample(paths.stick_breaking(3, late), key, 9, (20_000,))
    assert_allclose(sampled.mean(1), late(np.linspace(0, 1, 9)), atol=0.01)


@pytest.mark.parametrize(("parameters", "early"), [("uniform", 0.25), ("gaussian", 0.07)])
def test_hypergeometric_paths_step_up_where_their_parameter_says(parameters, early, key):
    sampled = np.asarray(paths.sample(paths.hypergeometric(parameters), key, 21, (5000,)))
    assert (np.diff(sampled, axis=0) >= -1e-6).all()
    assert_allclose(sampled.mean(1)[[0, 5, 10, 20]], [0, early, 0.5, 1], atol=0.02)


def test_a_path_of_ones_own_against_a_plain_loop(key):
    def bent(key, time, shape):
        return time ** jax.random.uniform(key, shape, jnp.float32, 0.5, 2)

    model, each = mlp(), []
    for path in range(5):
        points = np.array(
            [bent(jax.random.fold_in(key, path), time, SHAPE) * X for time in np.linspace(0, 1, 7, dtype="f")]
        )
        gradients = jax.grad(lambda batch: model(batch)[:, 2].sum())(points)
        each.append(np.trapezoid(gradients, points, axis=0))
    for batch_size in (3, 12):
        result = jtrace.spi(model, X, 2, key=key, path=bent, paths=5, steps=7, batch_size=batch_size)
        assert_allclose(result.values, np.mean(each, 0), atol=1e-5)
        assert_allclose(result.variance, np.var(each, 0, ddof=1), rtol=1e-2, atol=1e-8)
    chances = stats.norm.sf(np.quantile(result.values, 0.95), result.values, np.sqrt(result.variance))
    assert_allclose(result.probability_map(), chances, atol=1e-3)


def test_a_straight_path_or_a_large_alpha_gives_integrated_gradients(key):
    truth = jtrace.integrated_gradients(mlp(), X, steps=30, rule="trapezoid").values
    assert relative_error(jtrace.spi(mlp(), X, key=key, path=paths.straight(), paths=1).values, truth) < 1e-5
    assert relative_error(jtrace.spi(mlp(), X, key=key, alpha=1e6).values, truth) < 1e-3


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.slow
def test_batch_size_changes_only_rounding(estimator, key):
    explain = functools.partial(jtrace.spi, mlp(), X, key=key, paths=5, steps=9, estimator=estimator)
    assert relative_error(explain(batch_size=4).values, explain().values) < 1e-4


def test_shared_channels_move_together(key):
    def contrast(batch):  # flat along any path on which the two channels stay equal
        return ((batch[..., 0] - batch[..., 1]) ** 3).sum(1, keepdims=True)

    assert_array_equal(jtrace.spi(contrast, np.ones((4, 2), "f"), key=key, share_channels=True).values, 0)
    assert np.abs(jtrace.spi(contrast, np.ones((4, 2), "f"), key=key).values).min() > 1e-3


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.slow
def test_memory_grows_with_neither_paths_nor_steps(estimator, key):
    def explain(paths, steps, model, x):
        return jtrace.spi(model, x, 0, key=key, paths=paths, steps=steps, estimator=estimator, batch_size=4).values

    def penalty(paths, model, x):
        return (explain(paths, 6, model, x) ** 2).sum()

    model, x = mlp((64, 64, 3)), normal(0, 64, 64, 3)
    small, large = (scratch_bytes(functools.partial(explain, n, n + 2), model, x) for n in (80, 800))
    assert large < 1.1 * small
    small, large = (scratch_bytes(jax.grad(functools.partial(penalty, n)), model, x) for n in (8, 800))
    assert large < 1.2 * small


def test_the_gradient_through_spi(key):
    weights = normal(0, 5)
    x = normal(1, 5)
    gradient = jax.grad(
        lambda model: (jtrace.spi(model, x, key=key, paths=4, steps=6, batch_size=2).values ** 2).sum()
    )(linear(weights))
    assert_allclose(jax.tree.leaves(gradient)[0], 2 * weights * x**2, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"key": None}, "pass key="),
        ({"alpha": 0}, "alpha must be"),
        ({"steps": 1}, "at least 2"),
        ({"paths": 2.5}, "whole number"),
        ({"estimator": "marginal", "path": paths.straight()}, "only stick-breaking"),
    ],
)
def test_refusals_name_the_cause(settings, message, key):
    with pytest.raises(ValueError, match=message):
        jtrace.spi(mlp(), X, **{"key": key} | settings)


def test_spi_p_needs_paths(key):
    with pytest.raises(ValueError, match="needs a variance"):
        jtrace.spi(mlp(), X, key=key, paths=5, steps=9, estimator="marginal").probability_map()
