"""Axes to draw on, and text that stays text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jtrace.core import checks
from jtrace.core.text import printable
from jtrace.plot.showing import new_figure


def one_panel(ax: Axes | None, size: tuple[float, float] = (4.2, 3.4)) -> Axes:
    return ax or new_figure(size).add_subplot()


def panels(ax: Axes | None, rows: int, columns: int, side: float = 2.0, **ratios: Any) -> Any:
    """A (rows, columns) array of axes, in a new figure or in the place of `ax`."""
    if ax is None:
        width = sum(ratios.get("width_ratios", [1] * columns))
        figure = new_figure((side * width + 0.3, side * rows + 0.45))
        return figure.subplots(rows, columns, squeeze=False, **ratios)
    place = ax.get_subplotspec()
    if place is None:
        raise ValueError("This plot has several panels, so ax must be a subplot.")
    axes = place.subgridspec(rows, columns, **ratios).subplots(squeeze=False)
    ax.remove()
    return axes


def figure_of(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def width_in_inches(ax: Axes) -> float:
    return ax.get_position().width * figure_of(ax).get_figwidth()


def as_text(name: object) -> str:
    """Matplotlib repeats a character that its font lacks in a warning, which would send an escape to the terminal."""
    return "\n".join(map(printable, str(name).split("\n")))


def set_title(ax: Axes, title: str | None) -> None:
    if title:
        ax.set_title(as_text(title), fontsize=10, parse_math=False)


def set_row_label(ax: Axes, label: str) -> None:
    ax.set_ylabel(as_text(label), fontsize=10, parse_math=False)


def add_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str], **place: Any) -> None:
    for text in ax.legend(handles, list(map(as_text, labels)), fontsize=8, frameon=False, **place).get_texts():
        text.set_parse_math(False)


def bare(ax: Axes) -> None:
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)


def as_picture(image: Any) -> np.ndarray:
    """uint8 pixels, or floats from 0 to 1, as (H, W, 3) uint8."""
    pixels = np.asarray(image)
    checks.channels_last(pixels.shape)
    if pixels.dtype != np.uint8:
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError(
                "A plot needs uint8 pixels or floats from 0 to 1. For a model's input, pass model.to_image(x)."
            )
        pixels = (pixels * 255).round().astype(np.uint8)
    return np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3))


def show_picture(ax: Axes, image: Any, title: str | None = None) -> None:
    ax.imshow(as_picture(image))
    bare(ax)
    set_title(ax, title)
