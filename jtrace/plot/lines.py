"""Curves, convergence and paths."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jtrace.core.manual import documented
from jtrace.paths import samplers
from jtrace.plot import canvas
from jtrace.results import Curve, Trajectory
from jtrace.search import History, Solution

_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.45, -0.2), "ncols": 3, "columnspacing": 0.8, "handlelength": 1.2}


def _style(ax: Axes, title: str | None, x_label: str, y_label: str) -> Figure:
    canvas.set_title(ax, title)
    ax.set_xlabel(canvas.as_text(x_label), fontsize=9, parse_math=False)
    ax.set_ylabel(canvas.as_text(y_label), fontsize=9, parse_math=False)
    ax.tick_params(labelsize=8)
    ax.margins(x=0)
    ax.spines[["top", "right"]].set_visible(False)
    return canvas.figure_of(ax)


def _outputs_of(curves: Iterable[Curve]) -> str:
    return ", ".join(dict.fromkeys(curve.output for curve in curves))


def line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": "-" if index < 10 else "--"}


@documented
def curves(
    curves: Curve | Mapping[str, Curve],
    *,
    title: str | None = None,
    output: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Deletion or insertion curves, with their areas in the legend.

    Args:
        curves: One `Curve`, or several by name.
        output: The vertical axis's label. The default is what the curves measured.

    Returns:
        The figure.

    Example:
        >>> curve = jtrace.deletion(model, x, jtrace.gradient(model, x), steps=4)
        >>> jtrace.plot.curves({"gradient": curve}).savefig("curves.png")
    """
    named, ax = curves if isinstance(curves, Mapping) else {"area": curves}, canvas.one_panel(ax)
    lines = [ax.plot(curve.fractions, curve.scores, **line_style(i))[0] for i, curve in enumerate(named.values())]
    canvas.add_legend(ax, lines, [f"{name} ({curve.auc:.3f})" for name, curve in named.items()])
    return _style(ax, title, "fraction of features", output or _outputs_of(named.values()))


@documented
def area(
    curves: Trajectory | tuple[Curve, Curve],
    *,
    title: str | None = None,
    unit: str = "features",
    output: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The LeRF and MoRF curves, and the area between them (TRACE's figure 12).

    Args:
        curves: A `Trajectory`, or a LeRF and a MoRF `Curve`.
        unit: What is deleted, for the horizontal axis's label.
        output: The vertical axis's label. The default is what the curves measured.

    Returns:
        The figure.

    Example:
        >>> jtrace.plot.area(jtrace.trace(model, x, features=2)).savefig("area.png")
    """
    (lerf, morf), ax = curves.curves() if isinstance(curves, Trajectory) else curves, canvas.one_panel(ax)
    least = ax.plot(lerf.fractions, lerf.scores, "--", color="C1")[0]
    most = ax.plot(morf.fractions, morf.scores, color="C0")[0]
    fractions = np.unique(lerf.fractions)
    upper, lower = (np.interp(fractions, curve.fractions, curve.scores) for curve in (lerf, morf))
    between = ax.fill_between(fractions, lower, upper, color="0.87", linewidth=0)
    labels = [f"LeRF {lerf.auc:.3f}", f"MoRF {morf.auc:.3f}", f"between {lerf.auc - morf.auc:.3f}"]
    canvas.add_legend(ax, [least, most, between], labels, **_BELOW)
    return _style(ax, title, f"fraction of {unit} deleted", output or _outputs_of([lerf, morf]))


@documented
def convergence(
    results: Mapping[str, Trajectory | Solution | History],
    *,
    title: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The best score against evaluations for several searches (TRACE's figure 9).

    Args:
        results: Searches' results, or their histories, by name.

    Returns:
        The figure.

    Example:
        >>> jtrace.plot.convergence({"exact": jtrace.trace(model, x, features=2)}).savefig("search.png")
    """
    ax, lines = canvas.one_panel(ax, (5, 3.6)), []
    for index, (name, result) in enumerate(results.items()):
        history = result if isinstance(result, History) else result.history
        if history is None:
            raise ValueError(f"{name!r} has no history: it must come from a search.")
        lines += ax.plot(
            *history, drawstyle="steps-post", marker="o", markevery=[-1], clip_on=False, **line_style(index)
        )
    ax.set_xscale("log")
    canvas.add_legend(ax, lines, list(results))
    return _style(ax, title, "evaluations", "best score")


@documented
def paths(
    path: samplers.Path,
    key: jax.Array,
    *,
    count: int = 30,
    steps: int = 200,
    title: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Sampled paths of one value, and the straight one (SPI's figure 1).

    Args:
        path: A sampler from `jtrace.paths`, or a function `(key, time, shape)`.
        count: How many are drawn.
        steps: Points on each.

    Returns:
        The figure.

    Example:
        >>> jtrace.plot.paths(jtrace.paths.stick_breaking(), key, steps=20).savefig("paths.png")
    """
    ax = canvas.one_panel(ax, (3.4, 3.4))
    ax.plot(
        np.linspace(0, 1, steps),
        samplers.sample(path, key, steps, (count,)),
        color="C0",
        alpha=0.4,
        linewidth=0.9,
    )
    ax.plot([0, 1], [0, 1], "k--", linewidth=1)
    return _style(ax, title, "time", "position")
