"""Every method and metric, on every family of network and kind of input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import SHAPE, SMALL, convnet, normal

import jtrace

pytestmark = pytest.mark.slow
LIGHT = {
    "spi": {"paths": 2, "steps": 3},
    "guided_ig": {"steps": 2},
    "integrated_gradients": {"steps": 2},
    "smoothgrad": {"samples": 2},
    "rise": {"samples": 8},
    "lime": {"samples": 32},
}
NO_ATTENTION = {"attention_rollout"}
INSIDES = {"guided_backprop", "grad_cam", "full_grad", "deep_lift", "lrp", "attention_rollout"}


def bundled(architecture, plan):
    from flax import nnx

    model = jtrace.models.ARCHITECTURES[architecture](
        jtrace.models.Config(architecture, 3, plan=plan), rngs=nnx.Rngs(0)
    )
    return model, normal(0, 32, 32, 3), 2


def resnext():
    from jtrace.models.resnet import PLANS

    return bundled("resnext50_32x4d", (PLANS["resnext50_32x4d"][0], (1, 1, 1, 1)))


def bert():
    model = jtrace.models.load(SMALL / "distilbert")
    return model, model.preprocess("unforgettable acting, good"), None


def convolutional(*shape):
    from flax import nnx

    rank, rngs = len(shape) - 1, nnx.Rngs(0)
    conv = nnx.Conv(shape[-1], 3, (3,) * rank, bias_init=nnx.initializers.normal(), rngs=rngs)
    pool = functools.partial(jnp.mean, axis=tuple(range(1, 1 + rank)))
    return nnx.Sequential(conv, jax.nn.relu, pool), normal(0, *shape), 2


def pytree():
    def model(batch):
        return convnet()(batch["image"]) + (batch["row"] * batch["kind"]) @ np.eye(4, dtype="f")

    x = {"image": normal(0, *SHAPE), "row": normal(1, 4), "kind": np.int32([2])}
    return model, x, {"image": (1, 2), "row": 2, "kind": -1}


def pytorch():
    nn = pytest.importorskip("torch").nn
    module = nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return jtrace.from_torch(module.eval()), normal(0, *SHAPE), 2


# How to make the model, its input and some features; and the methods that must refuse it.
FAMILIES = {
    "vit": (lambda: (jtrace.models.load(SMALL / "vit"), normal(0, 32, 32, 3), 2), {"guided_backprop", "lrp"}),
    "convnext": (functools.partial(bundled, "convnext_atto", (8, (1, 1))), {"guided_backprop", "lrp", *NO_ATTENTION}),
    "resnext": (resnext, NO_ATTENTION),
    "bert": (bert, {"lrp"}),
    "signal": (functools.partial(convolutional, 300, 2), NO_ATTENTION),
    "volume": (functools.partial(convolutional, 5, 6, 7, 2), NO_ATTENTION),
    "pytree": (pytree, NO_ATTENTION),
    "torch": (pytorch, INSIDES),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_method_and_metric_runs(family, key):
    make, refusing = FAMILIES[family]
    model, x, features = make()
    like = x.ids if family == "bert" else x
    results = {}
    for name, method in jtrace.METHODS.items():
        takes_features = "features" in method.__kwdefaults__
        settings = LIGHT.get(name, {}) | ({"features": features} if takes_features else {})
        if name in refusing:
            with pytest.raises(ValueError, match=name):
                method(model, x, 1, key=key, **settings)
            continue
        results[name] = method(model, x, 1, key=key, **settings)
        values = results[name].values
        fits = jax.tree.map(
            lambda own, one: one.shape == own.shape[: one.ndim] and np.isfinite(one).all(), like, values
        )
        assert jax.tree.all(fits), name
        assert name == "grad_cam" or any(leaf.any() for leaf in jax.tree.leaves(values)), name

    best = results["trace"]
    for name, result in results.items():
        deleted = jtrace.deletion(model, x, result, features=features)
        inserted = jtrace.insertion(model, x, result, features=features, direction="lerf")
        np.testing.assert_allclose(deleted.auc, inserted.auc, atol=1e-5, err_msg=name)
        assert jtrace.normalized_score(model, x, result, best) < 1.001, name  # `best` is exact
    for metric in (jtrace.infidelity, jtrace.faithfulness_correlation):
        assert np.isfinite(metric(model, x, results["shapley"], key=key, samples=7, features=features))
    assert 0 < jtrace.sparseness(results["gradient"]) < 1
    assert family == "bert" or jtrace.sensitivity(jtrace.input_x_gradient, model, x, key=key, samples=2) > 0
    assert family in ("bert", "signal", "volume", "pytree") or np.isfinite(jtrace.road(model, x, best, steps=2).auc)
    if family != "torch":
        check = jtrace.sanity_check(jtrace.gradient, model, x, 1, layers=["fc"] if family == "resnext" else None)
        assert np.abs(check.spearman[-1]) < 0.999 or family == "bert"
