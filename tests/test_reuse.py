"""Masks on a grid look up a network's early activations. The truth is the whole network on the masked image."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from toys import convnet, normal

import jtrace
from jtrace.graph.operations import CONVOLUTION
from jtrace.inputs.features import grid
from jtrace.scoring import masks
from jtrace.scoring.masks import make_masker, with_table

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("architecture", "shape", "cells", "count", "convolutions"),
    [
        ("resnet18", (44, 53), (4, 5), 10_000, 2),  # in the middle of a block
        slow("resnet18", (50, 41), (4, 3), 200, 1),
        slow("resnet50", (64, 75), (4, 4), 10_000, 9),
        slow("vgg11", (45, 59), (5, 5), 10_000, 3),
        slow("inception_v3", (139, 145), (4, 4), 10_000, 5),
    ],
)
def test_looked_up_scores_are_the_networks_own(architecture, shape, cells, count, convolutions):
    model, x, reference = jtrace.models.create(architecture, 3), normal(0, *shape, 3), normal(1, *shape, 3)
    patches = grid(x, cells)
    masker = with_table(make_masker(model, x, 1, "logit", reference, patches, 6), count)
    assert sum(node.op.name == CONVOLUTION for node in masker.table.cut.early.nodes) >= convolutions
    keep = np.random.default_rng(0).random((6, patches.size)) < np.linspace(0, 1, 6)[:, None]
    truth = jax.jit(lambda model, x: model(x))(model, np.where(keep[:, patches.ids, None], x, reference))[:, 1]
    assert_allclose(masker(keep), truth, atol=2e-4 * np.ptp(truth) + 1e-5 * np.abs(truth).max())


@pytest.mark.parametrize(
    "measure",
    [
        lambda model, x: jtrace.score_order(model, x, np.arange(36), 1, features=6).lerf,
        lambda model, x: jtrace.deletion(model, x, normal(2, 30, 36), 1, features=(9, 9)).scores,
        lambda model, x: jtrace.occlusion(model, x, 1, features=(8, 9)).values,
        lambda model, x: jtrace.occlusion(model, x, 1, window=(6, 8), stride=(3, 4)).values,
    ],
    ids=["score_order", "deletion", "occlusion by patch", "occlusion by window"],
)
@pytest.mark.slow
def test_masks_on_a_grid_use_a_table_and_keep_their_gradients(measure, monkeypatch):
    model, x, tables = convnet(), normal(0, 30, 36, 3), []
    fill = masks._tabulate
    monkeypatch.setattr(masks, "_tabulate", lambda *args: tables.append(args) or fill(*args))

    def values_and_slopes():
        values, backward = jax.vjp(measure, model, x)
        return jax.tree.leaves((values, backward(values)))

    looked_up = values_and_slopes()
    assert len(tables) == 1
    monkeypatch.setattr(masks.cuts, "may_have_cuts", lambda graph: False)
    for ours, truth in zip(looked_up, values_and_slopes(), strict=True):
        assert_allclose(ours, truth, atol=1e-3 * np.abs(truth).max() + 1e-7)


@pytest.mark.parametrize("edited", [False, slow(True)])
@pytest.mark.slow
def test_a_search_reports_the_curves_of_its_order(small_resnet, edited):
    model, x = jtrace.models.load(small_resnet), normal(0, 44, 44, 3)
    patches = grid(x, 4)
    if edited:  # these ids are no grid's any more, whatever they claim
        patches = dataclasses.replace(patches, ids=np.where(np.arange(44) < 5, -1, patches.ids))
    settings = {"features": patches, "output": "logit", "batch_size": 16}
    best = jtrace.trace(model, x, 1, budget=150, **settings)
    again = jtrace.score_order(model, x, best.order, 1, **settings)
    assert_allclose([best.lerf, best.morf], [again.lerf, again.morf], atol=1e-4)


@pytest.mark.slow
def test_it_composes_with_transformations(small_resnet):
    model, images = jtrace.models.load(small_resnet), normal(0, 2, 44, 44, 3)

    def score(x):
        best = jtrace.trace(model, x, 1, features=4, budget=150, output="logit")
        return best.score, best.order

    (scores, orders), slopes = jax.jit(jax.vmap(jax.value_and_grad(score, has_aux=True)))(images)
    fixed = jax.value_and_grad(lambda x: jtrace.score_order(model, x, orders[1], 1, features=4, output="logit").score)
    truth, slope = fixed(images[1])
    assert_allclose(scores[1], truth, atol=1e-4)
    assert_allclose(slopes[1], slope, atol=1e-2 * np.abs(slope).max())
