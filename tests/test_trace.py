import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from toys import SHAPE, linear, mlp, normal

import jtrace
from jtrace import references, search

X = normal(7, *SHAPE)


def test_the_enumerated_case():
    def model(batch):
        total = batch.sum(1, keepdims=True)
        return jax.nn.relu(total - 10) + 3 * jax.nn.relu(total + 1) - 1

    x = np.float32([20, 50, 30])
    best = jtrace.trace(model, x, output="logit")
    assert (best.order.tolist(), best.values.tolist(), best.evaluations) == ([0, 2, 1], [0, 2, 1], 8)
    assert (best.lerf.tolist(), best.morf.tolist()) == ([392, 312, 192, 2], [392, 192, 72, 2])
    assert_allclose(best.score, 80, rtol=1e-6)
    assert_allclose(jtrace.occlusion(model, x).values, [80, 200, 120])


@pytest.mark.slow
def test_an_additive_model_sorts_patches_on_a_grid_that_does_not_divide():
    weights = normal(1, *SHAPE)
    best = jtrace.trace(linear(weights), X, features=(3, 4), output="logit", budget=200)
    ids = np.asarray(best.features.ids)
    assert ids[:, 0].tolist() == [0, 0, 0, 4, 4, 4, 8, 8]
    assert ids[0].tolist() == [0, 0, 0, 1, 1, 2, 2, 2, 3, 3]
    assert_array_equal(best.order, np.argsort([(weights * X)[ids == patch].sum() for patch in range(12)]))
    assert_array_equal(best.values, np.argsort(best.order)[ids])
    heat = best.heatmap()
    assert heat.shape == SHAPE[:2]
    assert_allclose(heat[0, 0], ((best.values[0, 0] + 1) / 12) ** 2, rtol=1e-5)


@pytest.mark.slow
def test_eager_jit_vmap_and_progress_agree_with_a_fresh_score(capsys):
    model, images = mlp(), normal(3, 3, *SHAPE)
    explain = functools.partial(jtrace.trace, features=4, budget=400)
    many = jax.jit(jax.vmap(explain, (None, 0)))(model, images)
    assert many.heatmap().shape == (3, *SHAPE[:2])
    for index, x in enumerate(images):
        one = explain(model, x, progress=index == 0)
        assert_array_equal(many.order[index], one.order)
        assert one.target == model(x[None]).argmax()
        fresh = jtrace.score_order(model, x, one.order, features=4)
        assert_allclose([many.score[index], fresh.score], float(one.score), atol=1e-6)
        assert_allclose([fresh.lerf, fresh.morf], [one.lerf, one.morf], atol=1e-6)
        assert_allclose(jtrace.deletion(model, x, one).scores, one.morf, atol=1e-6)
    assert "TRACE" in capsys.readouterr().err


def test_the_score_has_the_gradient_of_its_order():
    model = mlp()
    best = jtrace.trace(model, X, 1, features=2)
    searched = jax.grad(lambda x: jtrace.trace(model, x, 1, features=2).score)(X)
    direction = normal(5, *SHAPE)
    up, down = (jtrace.score_order(model, X + h * direction, best.order, 1, features=2).score for h in (0.01, -0.01))
    assert_allclose((searched * direction).sum(), (up - down) / 0.02, rtol=0.01)


@pytest.mark.parametrize("solver", [search.exact(), search.beam(20, None), search.anneal(iterations=400)])
@pytest.mark.slow
def test_empty_groups_change_no_area(solver, key):
    model, x = mlp((6,)), normal(0, 6)
    dense = jtrace.trace(model, x, features=np.array([0, 1, -1, 2, 3, 1]))
    ids = jnp.array([[1, 2, -1, 4, 6, 2], [6, 5, -1, 1, 0, 5], [0, 1, 2, 3, 4, 7]])
    many = jax.vmap(lambda ids: jtrace.trace(model, x, features=jtrace.Features(ids, 7), solver=solver, key=key))(ids)
    assert_allclose(many.score[:2], float(dense.score), atol=1e-6)
    assert_array_equal(many.values[:2], [dense.values] * 2)
    assert sorted(many.order[0, :3]) == [0, 3, 5]
    assert np.isnan(many.score[2])  # an id past the bound

    sparse = jtrace.score_order(model, x, np.roll(many.order[0], -2), features=ids[0])
    assert_allclose(sparse.score, dense.score, atol=1e-6)
    assert_allclose(jtrace.deletion(model, x, sparse).auc, dense.curves()[1].auc, atol=1e-6)


def test_tokens_keep_their_dtype_and_padding():
    scores = jnp.float32([0, 100, 3, -2, 1])

    def model(tokens):
        assert tokens.dtype == jnp.int32
        return scores[tokens].sum(1, keepdims=True)

    tokens, ids = np.int32([2, 3, 4, 1]), np.array([0, 1, 2, -1])
    best = jtrace.trace(model, tokens, features=ids, reference=0, output="logit")
    assert (best.order.tolist(), best.lerf.tolist(), best.values.tolist()) == (
        [1, 2, 0],
        [102, 104, 103, 100],
        [2, 0, 1, -1],
    )
    with pytest.raises(ValueError, match="explicit reference"):
        jtrace.trace(model, tokens)
    with pytest.raises(ValueError, match="cannot represent"):
        jtrace.trace(model, tokens, reference=0.5)


def test_superpixels_follow_edges():
    image = np.zeros((24, 24, 3), np.uint8)
    image[:, 9:] = (255, 0, 0)
    features = jtrace.superpixels(image, 9)
    assert set(features.ids[:, :9].ravel()).isdisjoint(features.ids[:, 9:].ravel())
    assert features.present().all()


def test_references():
    assert_allclose(references.blur(X, sigma=1.5), ndimage.gaussian_filter(X, (1.5, 1.5, 0)), atol=1e-5)
    impulse = np.zeros((11, 11))
    impulse[5, 5] = 1
    kernel = ndimage.gaussian_filter(impulse, 5)[..., None]
    assert_allclose(references.rise_blur(X), ndimage.correlate(X, kernel, mode="constant"), atol=1e-5)
    assert_allclose(references.mean(X)[3, 4], X.mean((0, 1)), atol=1e-6)
    assert_allclose(references.patch_mean(features=2)(X)[7, 0], X[4:, :5].mean((0, 1)), atol=1e-6)
    assert_allclose(references.noise(key=jax.random.key(0), scale=2)(np.zeros(9999, "f")).std(), 2, rtol=0.05)

    model = mlp()
    curves = jtrace.score_order(model, X, np.arange(4), 0, features=2, reference=references.mean, output="logit")
    assert_allclose(curves.lerf[-1], model(references.mean(X)[None])[0, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": 9}, "finer than the 8 x 10 positions"),
        ({"features": np.zeros((10, 8), int)}, r"leading part of x \(8, 10, 3\)"),
        ({"features": np.zeros((8, 10))}, "integer ids"),
        ({"features": np.arange(-2, 6)}, "from -2 to 5"),
        ({"features": jtrace.Features(np.arange(8), 4)}, "between -1 and 3"),
        ({"reference": np.zeros((3, 8, 10))}, "does not broadcast"),
        ({"reference": "blur"}, "jtrace.references"),
        ({"reference": np.nan}, "does not read it as missing"),
        ({"output": "softmax"}, "'probability', 'logit'"),
        ({"output": lambda logits, target: logits, "features": 1}, "to a scalar"),
        ({"batch_size": 0}, "batch_size must be"),
    ],
)
def test_refusals_name_the_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        jtrace.trace(mlp(), X, **settings)


def test_an_order_must_be_a_permutation():
    with pytest.raises(ValueError, match="exactly once"):
        jtrace.score_order(mlp(), X, [0, 1, 1, 3], features=2)
    assert np.isnan(jax.jit(functools.partial(jtrace.score_order, features=2))(mlp(), X, jnp.array([0, 1, 1, 3])).score)
