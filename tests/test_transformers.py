"""ViT, ConvNeXt and BERT against their originals, and what only a transformer can do."""

import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from toys import SMALL, normal, relative_error

import jtrace

TRUTH = np.load(Path(__file__).parent / "data" / "transformer_outputs.npz")
SENTENCE = "A dull plot, but the naïve acting is unforgettable."
X = normal(0, 32, 32, 3)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PRETRAINED = [
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "timm/deit_tiny_patch16_224.fb_in1k",
    "timm/convnext_atto.d2_in1k",
    "google/vit-base-patch16-224",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]


@pytest.fixture(scope="module")
def vit():
    return jtrace.models.load(SMALL / "vit")


@pytest.mark.parametrize("name", ["vit", "bert", "distilbert", *map(slow, PRETRAINED)])
def test_logits_and_gradients_are_the_originals(name):
    model = jtrace.models.load(name if "/" in name else SMALL / name)
    if "bert" in name:
        x = model.preprocess(SENTENCE, "good acting" if name == "bert" else None)
        seen, sample = x.ids, np.asarray(x.attention_mask)
    else:
        seen = x = model.preprocess(jtrace.read_image(jtrace.sample_photo()))
        sample = np.s_[::7, ::7]
    assert_allclose(seen[sample], TRUTH[f"{name}/input"], atol=1e-5)
    assert_allclose(jax.jit(type(model).__call__)(model, x[None])[0], TRUTH[f"{name}/logits"], atol=2e-3)
    assert relative_error(jtrace.gradient(model, x).values[sample], TRUTH[f"{name}/gradient"]) < 0.01


@pytest.mark.slow
def test_dropped_patches_are_never_seen(vit):
    """The truth runs the blocks on a shorter sequence."""

    @jax.jit
    def logit_of(kept):
        patches = vit.patch_embed(X[None]).reshape(1, 16, -1) + vit.pos_embed[:, 1:]
        tokens = jnp.concatenate([vit.cls_token[...] + vit.pos_embed[:, :1], patches[:, kept]], 1)
        for block in vit.blocks:
            tokens = block(tokens)
        return vit.head(vit.norm(tokens[:, 0]))[0, 1]

    order = np.random.default_rng(0).permutation(16)
    settings = {"features": 4, "reference": jtrace.references.drop, "output": "logit", "batch_size": 3}
    result = jtrace.score_order(vit, X, order, "good", **settings)
    for deleted in (0, 4, 9, 13, 16):
        assert_allclose(result.lerf[deleted], logit_of(order[deleted:]), atol=1e-4)
    assert_allclose(result.morf[12], logit_of(order[:4]), atol=1e-4)

    best = jax.jit(lambda x: jtrace.trace(vit, x, 1, **settings | {"features": 2}))(X)
    assert_allclose(jtrace.normalized_score(vit, X, best, best), 1, atol=1e-3)
    with pytest.raises(ValueError, match="features=4"):
        jtrace.deletion(vit, X, X, reference=jtrace.references.drop)
    with pytest.raises(ValueError, match="remove features whole"):
        jtrace.integrated_gradients(vit, X, reference=jtrace.references.drop)


@pytest.mark.parametrize(("layer", "tapped"), [(None, "blocks.1.norm1"), ("blocks.0", "blocks.0")])
def test_grad_cam_on_tokens(vit, layer, tapped):
    def run(nudge):
        seen = []

        def tap(name, value, activation=None):
            seen.extend([value] * (name == tapped))
            return value + nudge if name == tapped else value

        return vit(X[None], tap=tap)[0, 2], seen[0]

    gradient, tokens = jax.jit(jax.grad(run, has_aux=True))(jnp.zeros((1, 17, 16)))
    truth = (np.asarray(tokens)[0, 1:] @ np.asarray(gradient)[0, 1:].mean(0)).reshape(4, 4)
    assert_allclose(jtrace.grad_cam(vit, X, 2, layer=layer, relu=False, upsample=False).values, truth, atol=1e-5)


def test_grad_cam_finds_the_patches_of_a_users_transformer():
    """Its class token comes last, it has no convolution, and its image is not square."""
    embed, mix, token, x = normal(0, 12, 8), normal(1, 8, 8) / 3, normal(2, 1, 8), normal(3, 4, 6, 3)

    def tokens_of(x):
        return jnp.concatenate([x.reshape(2, 2, 3, 2, 3).swapaxes(1, 2).reshape(6, 12) @ embed / 4, token])

    def head(tokens):
        return (jax.nn.softmax(tokens @ tokens.T / 8) @ (tokens @ mix))[-1]

    truth = tokens_of(x)[:6] @ jax.grad(lambda tokens: head(tokens)[1])(tokens_of(x))[:6].mean(0)
    result = jtrace.grad_cam(jax.vmap(lambda x: head(tokens_of(x))), x, 1, relu=False, upsample=False)
    assert_allclose(result.values, truth.reshape(2, 3), atol=1e-5)


def test_transformers_files_are_checked(tmp_path):
    folder = shutil.copytree(SMALL / "bert", tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    for change, message in [
        ({"hidden_act": "relu"}, "hidden_act='relu'.*load_torch"),
        ({"model_type": "roberta"}, "roberta.*load_torch"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers can be at most"),
        ({"num_hidden_layers": 1}, "unexpected bert.encoder.layer.1"),
        ({"intermediate_size": 8}, r"intermediate.dense.bias has shape \(24,\)"),
        ({"vocab_size": 5}, "more tokens"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=message):
            jtrace.models.load(folder)

    (folder / "config.json").write_text(json.dumps(config | {"problem_type": "multi_label_classification"}))
    model = jtrace.models.load(folder)
    x = model.preprocess(SENTENCE, "good acting")
    assert_allclose(jtrace.deletion(model, x, x.ids, 0).scores[0], jax.nn.sigmoid(TRUTH["bert/logits"][0]), atol=1e-4)


def test_a_vit_refuses_another_size_of_image(vit):
    with pytest.raises(ValueError, match=r"images of \(32, 32\)"):
        jtrace.gradient(vit, X[:24])
    assert_array_equal(vit.labels, ["bad", "good", "odd"])
