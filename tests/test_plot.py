import io

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from toys import SHAPE, SMALL, convnet, mlp, normal

import jtrace
from jtrace import plot
from jtrace.plot.showing import MOST_OPEN

X = normal(7, *SHAPE)
IMAGE = np.random.default_rng(0).integers(100, size=SHAPE, dtype=np.uint8)
HOSTILE = r"_$\frac$"


@pytest.fixture(scope="module")
def best():
    return jtrace.trace(convnet(), X, features=2)


def test_colours_suit_the_map(best):
    signed, ranks, blank = (plot.heatmap(one).axes[0].images[0] for one in (X, best, np.full((4, 4), -3.0)))
    assert (signed.cmap.name, ranks.cmap.name) == ("RdBu_r", "Reds")
    assert signed.norm.vmin == -signed.norm.vmax
    assert_array_equal(blank.norm(blank.get_array()), 0)
    assert len(plot.heatmap(np.float32([1, np.nan, -1])).axes[0].patches) == 3


def test_a_shared_scale():
    for shared, ratio in [(True, 1), (False, 10)]:
        small, large = (ax.images[0].norm.vmax for ax in plot.heatmaps({"a": X, "b": 10 * X}, shared_scale=shared).axes)
        assert_allclose(large / small, ratio, rtol=1e-5)


def test_lines_show_the_results(best):
    lerf, morf = plot.area(best).axes[0].lines
    assert_array_equal([lerf.get_ydata(), morf.get_ydata()], [best.lerf, best.morf])
    assert plot.convergence({"exact": best}).axes[0].lines[0].get_xydata()[-1].tolist() == [16, best.history.scores[-1]]
    assert len(plot.paths(jtrace.paths.straight(), jax.random.key(0), count=3).axes[0].lines) == 4


def test_the_animation_deletes_in_order(best, tmp_path):
    plot.animation(best, IMAGE, tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 5
        gif.seek(1)
        assert_array_equal(np.asarray(gif.convert("RGB"))[..., 0] == 124, best.values == 0)


def test_every_plot_draws_into_a_given_ax_and_keeps_text(best):
    curves = {"deletion": {HOSTILE: jtrace.deletion(convnet(), X, best)}}
    check = jtrace.sanity_check(jtrace.gradient, convnet(), X)
    for draw in (
        lambda ax: plot.sequence(best, IMAGE, title=HOSTILE, ax=ax),
        lambda ax: plot.overview(IMAGE, {HOSTILE: X}, {HOSTILE: best.curves()}, title=HOSTILE, ax=ax),
        lambda ax: plot.comparison(IMAGE, {HOSTILE: X}, curves, ax=ax),
        lambda ax: plot.comparison(IMAGE, {HOSTILE: X}, curves, game="deletion", ax=ax),
        lambda ax: plot.sanity({HOSTILE: check}, ax=ax),
    ):
        figure = Figure()
        assert draw(figure.add_subplot()) is figure
        figure.savefig(io.BytesIO())  # it would fail if the name were parsed as a formula
        assert any(
            HOSTILE[1:] in text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))
        )


def test_a_normalised_input_is_not_drawn_as_a_photo(best):
    with pytest.raises(ValueError, match="to_image"):
        plot.heatmap(best, X)


def test_a_shared_scale_for_each_method_of_a_sanity_check():
    def check(size):
        return jtrace.SanityCheck(size * X[..., 0], size * X[None, ..., 0] / 10, [1], [1], 0, ("fc",), "cascading")

    axes = plot.sanity({"a": check(1), "b": check(1000)}, shared_scale=True).axes
    a, faint_a, b, faint_b = (ax.images[0].norm(ax.images[0].get_array()) - 0.5 for ax in axes)
    assert_allclose([b, 10 * faint_a, 10 * faint_b], [a, a, a], atol=1e-5)


def test_a_curves_axis_names_its_output():
    def margin(logits, target):
        return logits[target] - logits.mean()

    for output, name in [("logit", "logit"), (margin, "margin")]:
        curve = jtrace.deletion(mlp((4,)), normal(0, 4), np.arange(4), output=output)
        assert plot.curves({"one": curve}).axes[0].get_ylabel() == name
        assert plot.area((curve, curve)).axes[0].get_ylabel() == name


def test_an_escape_in_a_name_never_reaches_a_warning(tmp_path, recwarn):
    name, curve = "cat\x1b[2J", jtrace.Curve(np.arange(2), np.arange(2), 0.5)
    for figure in (plot.heatmaps({name: {name: np.eye(4)}}), plot.curves({name: curve}, title=name, output=name)):
        figure.savefig(tmp_path / "figure.png")
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def test_signals_and_volumes_have_their_axes():
    values = normal(0, 6000, 2)
    shading = plot.signal(values, values, rate=2000).axes[0].images[0]
    assert shading.get_extent()[:2] == [0, 3]
    assert_allclose(shading.get_array()[0], values.sum(1).reshape(-1, 3).mean(1), atol=1e-6)
    strip = plot.strip(values[:50], rows=["left", HOSTILE])
    strip.savefig(io.BytesIO())
    assert_array_equal(strip.axes[0].images[0].get_array(), values[:50].T)
    volume = normal(1, 5, 8, 6, 2)
    cells = plot.slices(volume, volume, axis=1, count=2).axes
    assert [cell.get_title() for cell in cells] == ["slice 2", "slice 6"]
    assert_allclose(cells[1].images[1].get_array(), volume[:, 6].sum(-1))


def test_each_word_has_the_colour_of_its_tokens_sum():
    model = jtrace.models.load(SMALL / "bert")
    x = model.preprocess("unforgettable " + "plot " * 30 + "bad")
    values = np.select([x.words == 0, x.words == 31], [1, -3], 0)
    first, *_, last = texts = plot.words(values, model, x, cmap="bwr").axes[0].texts
    assert [text.get_text() for text in texts] == model.words(x) and last.xyann[1] < first.xyann[1]
    assert [text.get_bbox_patch().get_facecolor() for text in (first, last)] == [(1, 0, 0, 1), (0, 0, 1, 1)]


def test_pyplot_knows_the_newest_figures_and_lets_older_ones_go(tmp_path):
    plt.close("all")
    own = plt.figure()
    figures = [jtrace.plot.heatmap(np.eye(2), colorbar=False) for _ in range(MOST_OPEN + 2)]
    assert plt.gcf() is figures[-1]
    assert {plt.figure(number) for number in plt.get_fignums()} == {own, *figures[2:]}
    figures[0].savefig(tmp_path / "first.png")
    plt.close("all")
