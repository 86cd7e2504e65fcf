"""Explanations as maps."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jtrace.core import checks
from jtrace.core.manual import documented
from jtrace.plot import canvas, colouring
from jtrace.results import Explanation, SanityCheck


def flat_map(explanation: Explanation) -> np.ndarray:
    """One value for each position, summed over channels."""
    values = colouring.drawn_values(explanation)
    if not 1 <= values.ndim <= 3:
        raise ValueError(
            f"A plot takes one example's explanation, but got shape {values.shape}. For a volume, use plot.slices."
        )
    checks.channels_last(values.shape)
    return values.sum(2) if values.ndim == 3 else values


def _shared_limit(explanations: Iterable[Explanation]) -> float:
    return max(colouring.colour_limit(flat_map(one)) for one in explanations)


@documented
def heatmap(
    explanation: Explanation,
    image: Any = None,
    *,
    limit: float | None = None,
    cmap: str | None = None,
    colorbar: bool = True,
    title: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """One explanation: red above 0 and blue below, or as bars if it has one axis.

    Args:
        explanation: A result, or values of shape (features,), (H, W) or (H, W, C), whose channels are summed.
        image: A photo, such as `model.to_image(x)`, to show in grey under the map.
        colorbar: Whether to draw the scale beside the map.

    Returns:
        The figure.

    Example:
        >>> jtrace.plot.heatmap(jtrace.gradient(model, x), image, cmap="PuOr").savefig("map.png")
    """
    values, ax = flat_map(explanation), canvas.one_panel(ax, (3.9, 3.4))
    canvas.set_title(ax, title)
    if values.ndim == 1:
        ax.bar(np.arange(len(values)), values, color=np.where(values < 0, "C0", "C3").tolist())
        ax.set_xlabel("feature")
        return canvas.figure_of(ax)
    scale = colouring.scale_of(values, limit, cmap)
    colouring.show(ax, values, scale, None if image is None else canvas.as_picture(image).mean(2) / 255)
    canvas.bare(ax)
    if colorbar:
        colouring.add_bar(ax, scale)
    return canvas.figure_of(ax)


@documented
def heatmaps(
    explanations: Mapping[str, Explanation] | Mapping[str, Mapping[str, Explanation]],
    image: Any = None,
    *,
    shared_scale: bool = False,
    cmap: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Named maps in a row, or `{row: {column: explanation}}` in a table (TRACE's figure 8).

    Args:
        explanations: Results or values, by the names to write above them.
        shared_scale: One colour scale for all, in place of one for each.

    Returns:
        The figure.

    Example:
        >>> maps = {"gradient": jtrace.gradient(model, x), "Grad-CAM": jtrace.grad_cam(model, x)}
        >>> jtrace.plot.heatmaps(maps, image).savefig("maps.png")
    """
    table: Any = explanations if all(isinstance(row, Mapping) for row in explanations.values()) else {"": explanations}
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    limit = _shared_limit(one for row in table.values() for one in row.values()) if shared_scale else None
    axes = canvas.panels(ax, len(table), len(columns), 2.0 if len(columns) < 9 else 1.1)
    for row, (name, cells) in enumerate(table.items()):
        for cell, column in zip(axes[row], columns, strict=True):
            canvas.bare(cell)
            if column in cells:
                heatmap(cells[column], image, limit=limit, cmap=cmap, colorbar=False, ax=cell)
            if not row:
                cell.set_title(
                    canvas.as_text(column), fontsize=10 if len(columns) < 9 else 7, parse_math=False, wrap=True
                )
        canvas.set_row_label(axes[row, 0], str(name).replace("_", "\n"))
    return canvas.figure_of(axes[0, 0])


@documented
def sanity(
    checks: SanityCheck | Mapping[str, SanityCheck], *, shared_scale: bool = False, ax: Axes | None = None
) -> Figure:
    """Each method's maps as layers are randomised, with their rank correlations (TRACE's figure 11).

    Args:
        checks: What `sanity_check` returned, or several by name.
        shared_scale: One colour scale for each method's row, in place of one for each map.

    Returns:
        The figure.

    Example:
        >>> jtrace.plot.sanity(jtrace.sanity_check(jtrace.gradient, model, x)).savefig("sanity.png")
    """
    named = checks if isinstance(checks, Mapping) else {"": checks}
    table = {
        method: {"original": check.original}
        | {
            layer.replace(".", ".\n", layer.count(".") > 1): one
            for layer, one in zip(check.layers, check.maps, strict=True)
        }
        for method, check in named.items()
    }
    for row in table.values() if shared_scale else ():
        limit = _shared_limit(row.values())
        row |= {layer: one / limit for layer, one in row.items()}
    figure = heatmaps(table, shared_scale=shared_scale, ax=ax)
    labels = [label for check in named.values() for label in ("Spearman:", *(f"{rank:.2f}" for rank in check.spearman))]
    for cell, label in zip(figure.axes[-len(labels) :], labels, strict=True):
        cell.set_xlabel(label, fontsize=8)
    return figure
