"""Pytrees in and out, signals, volumes, and classes by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from toys import SHAPE, convnet, linear, mlp, normal

import jtrace

TREE = {"age": np.float32(2), "image": np.ones((2, 2, 1), "f"), "kind": np.int32([3]), "row": np.float32([1, -1, 3])}
PIXELS, COLUMNS = np.float32([[5, -7], [0.5, 9]]), np.float32([4, 6, 1])


def additive(batch):
    total = (batch["image"][..., 0] * PIXELS[None]).sum((1, 2)) + batch["row"] @ COLUMNS
    return (total + batch["age"] ** 3 + 2 * batch["kind"][:, 0])[:, None]


def test_one_order_ranks_the_features_of_all_arrays():
    reference = {"age": 0, "image": None, "kind": 0, "row": 0}
    best = jtrace.trace(additive, TREE, reference=reference, output="logit")
    worth = [8, 5, -7, 0.5, 9, 6, 4, -6, 3]
    assert_array_equal(best.order, np.argsort(worth))
    assert_array_equal(best.values["row"], np.argsort(np.argsort(worth))[6:])

    features = {"age": None, "image": 1, "kind": -1, "row": np.array([0, 1, 0])}
    drops = jtrace.occlusion(additive, TREE, features=features)
    assert_allclose(jax.flatten_util.ravel_pytree(drops.values)[0], [8, *[7.5 / 4] * 4, 0, 3.5, -6, 3.5])
    scored = jtrace.score_explanation(additive, TREE, drops, features=features)
    assert scored.order.tolist() == [3, 2, 1, 0]
    with pytest.raises(ValueError, match="features -1"):
        jtrace.trace(additive, TREE)
    with pytest.raises(ValueError, match="structure of x"):
        jtrace.trace(additive, TREE, features=2)


def test_a_model_that_takes_no_pytree_is_told_what_it_got():
    with pytest.raises(AttributeError, match="a tuple of batches"):
        jtrace.gradient(mlp(), (normal(0, *SHAPE), normal(1, *SHAPE)))


def test_gradients_of_a_pytree(key):
    result = jtrace.integrated_gradients(additive, TREE, reference={"age": 1, "image": 0, "kind": None, "row": 0})
    assert_allclose(result.values["age"], 7, rtol=1e-5)
    assert_allclose(result.values["image"][..., 0], PIXELS, rtol=1e-5)
    assert_allclose(result.values["row"], [4, -6, 3], rtol=1e-5)
    assert_array_equal(result.values["kind"], [0])

    # Each array's noise follows its own range.
    pair = np.float32([0, 1]), np.float32([0, 100])
    smooth = jtrace.smoothgrad(lambda both: jnp.sin(both[0][:, :1]) + 0 * both[1][:, :1], pair, key=key, samples=2000)
    assert_allclose(smooth.values[0][0], np.exp(-(0.15**2) / 2), atol=0.01)


def test_each_image_of_a_pytree_gets_its_own_grad_cam():
    first, second, x = convnet(), convnet(seed=3), (normal(0, *SHAPE), normal(1, *SHAPE), normal(2, 4))
    result = jtrace.grad_cam(lambda batch: first(batch[0]) + second(batch[1]) + batch[2], x, 1, relu=False)
    for model, image, values in zip((first, second), x, result.values, strict=False):
        assert_allclose(values, jtrace.grad_cam(model, image, 1, relu=False).values, atol=1e-5)
    assert_array_equal(result.values[2], np.zeros(4))


def test_any_output_with_a_function():
    weights, x = normal(0, 3, 5), normal(1, 4, 6, 3)

    def segment(batch):
        return {"classes": batch @ weights, "count": (batch > 0).sum((1, 2, 3))}

    def region(output, target):
        return output["classes"][:2, :3, target].sum()

    truth = np.zeros(x.shape)
    truth[:2, :3] = weights[:, 4]
    assert_allclose(jtrace.gradient(segment, x, 4, output=region).values, truth, atol=1e-6)
    drops = jtrace.occlusion(segment, x, 4, features=2, output=region).values
    assert_allclose(drops[::2, ::3], [[(truth * x).sum(), 0], [0, 0]], atol=1e-5)
    assert np.isnan(jax.jit(lambda target: jtrace.gradient(segment, x, target, output=region).values)(5)).all()
    for target, output, message in [(5, region, "0 to 4"), (None, region, "needs a target"), (0, "logit", "output=")]:
        with pytest.raises(ValueError, match=message):
            jtrace.gradient(segment, x, target, output=output)
    assert jtrace.gradient(segment, x, output=lambda output, _: output["classes"].sum()).values.any()


@pytest.mark.parametrize(
    ("shape", "features", "grid"),
    [
        ((100,), 8, (8,)),
        ((100, 12), 8, (8,)),
        ((20, 20), 4, (4, 4)),
        ((20, 20), (4,), (4,)),
        ((5000,), None, (49,)),
        ((300, 2), None, (49,)),
        ((6, 8, 9), (2, 4, 3), (2, 4, 3)),
        ((6, 8, 9, 2), None, (4, 4, 4)),
        ((6, 8, 9, 2), 2, (2, 2, 2)),
    ],
)
@pytest.mark.slow
def test_segments_and_blocks(shape, features, grid):
    weights = normal(0, *shape)
    result = jtrace.score_explanation(linear(weights), np.ones(shape, "f"), weights, features=features, output="logit")
    sums = weights.reshape(*shape[: len(grid)], -1).sum(-1)
    for axis, count in enumerate(grid):
        sums = np.add.reduceat(sums, -(-np.arange(count) * shape[axis] // count), axis)
    assert_array_equal(result.order, np.argsort(sums.ravel()))
    assert_allclose(-np.diff(result.lerf), np.sort(sums.ravel()), atol=1e-3)
    assert result.heatmap().shape == shape[: len(grid)]


def test_windows_over_a_volume():
    weights = normal(0, 4, 4, 8, 1)
    result = jtrace.occlusion(linear(weights), np.ones_like(weights), stride=(1, 1, 2))
    assert_allclose(result.values[..., ::2], weights.reshape(4, 4, 4, 2).sum(-1), atol=1e-5)
    with pytest.raises(ValueError, match="channels-first volume"):
        jtrace.trace(mlp((2, 8, 8, 8)), normal(0, 2, 8, 8, 8))


def test_a_class_by_name():
    model, x = mlp(), normal(0, *SHAPE)
    with pytest.raises(ValueError, match="no labels"):
        jtrace.gradient(model, x, "collie")
    model.labels = ["ant", "collie", "Border collie", "cat"]
    assert jtrace.gradient(model, x, "border collie").target == 2
    assert jtrace.occlusion(jtrace.prepare(model, x), x, "collie", features=2).target == 1
    with pytest.raises(ValueError, match="Close names: 'collie'"):
        jtrace.gradient(model, x, "colie")
