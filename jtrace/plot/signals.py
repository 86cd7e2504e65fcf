"""Explanations of signals, spectrograms and volumes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jtrace.core import checks
from jtrace.core.manual import documented
from jtrace.plot import canvas, colouring
from jtrace.results import Explanation

_WIDE = (7, 2.4)
_MOST_COLUMNS = 2000  # more than a figure has pixels for


def _thinned(values: np.ndarray) -> np.ndarray:
    """The means over runs of a long first axis."""
    if len(values) <= _MOST_COLUMNS:
        return values
    return np.stack([run.mean(0) for run in np.array_split(values, _MOST_COLUMNS)])


def _label_time(ax: Axes, length: int, rate: float | None) -> float:
    """Returns where the axis ends."""
    ax.set_xlabel("sample" if rate is None else "time (s)", fontsize=9)
    ax.tick_params(labelsize=8)
    return length / float(checks.real("rate", 1 if rate is None else rate))


@documented
def signal(
    explanation: Explanation,
    x: Any,
    *,
    rate: float | None = None,
    limit: float | None = None,
    cmap: str | None = None,
    title: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """A signal as a line for each channel, over a shading of its explanation.

    Args:
        explanation: Values of shape (length,), or (length, channels), which are summed.
        x: The signal, (length,) or (length, channels).
        rate: Samples a second. Without it the axis counts samples.

    Returns:
        The figure.

    Example:
        >>> wave = np.sin(np.arange(100) / 5)
        >>> jtrace.plot.signal(wave**3, wave, rate=50).savefig("signal.png")
    """
    values, samples = colouring.drawn_values(explanation), np.asarray(x, np.float32)
    if samples.ndim not in (1, 2) or not values.ndim or values.shape != samples.shape[: values.ndim]:
        raise ValueError(
            f"plot.signal takes one (length, channels) signal and its values, got {samples.shape} and {values.shape}."
        )
    ax, values = canvas.one_panel(ax, _WIDE), _thinned(values.reshape(len(values), -1).sum(1))
    end, scale = _label_time(ax, len(samples), rate), colouring.scale_of(values, limit, cmap)
    ax.plot(np.linspace(0, end, len(samples), endpoint=False), samples, color="0.1", linewidth=0.7)
    colouring.show(ax, values[None], scale, extent=(0, end, *ax.get_ylim()), aspect="auto")
    ax.images[-1].set_alpha(0.7)
    canvas.set_title(ax, title)
    colouring.add_bar(ax, scale)
    return canvas.figure_of(ax)


@documented
def strip(
    explanation: Explanation,
    *,
    rate: float | None = None,
    rows: list[str] | None = None,
    limit: float | None = None,
    cmap: str | None = None,
    title: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """A heat strip with time across and a row for each channel or frequency, the first at the bottom.

    Args:
        explanation: Values of shape (length,) or (length, channels).
        rate: Samples a second. Without it the axis counts samples.
        rows: The channels' names.

    Returns:
        The figure.

    Example:
        >>> jtrace.plot.strip(np.eye(20, 2), rows=["left", "right"]).savefig("strip.png")
    """
    values = colouring.drawn_values(explanation)
    if values.ndim not in (1, 2):
        raise ValueError(f"plot.strip takes values of shape (length,) or (length, channels), got {values.shape}.")
    ax, columns = canvas.one_panel(ax, _WIDE), _thinned(values.reshape(len(values), -1))
    if rows is not None and len(rows) != columns.shape[1]:
        raise ValueError(f"There are {len(rows)} names in rows for {columns.shape[1]} channels.")
    end, scale = _label_time(ax, len(values), rate), colouring.scale_of(columns, limit, cmap)
    place: Any = {"extent": (0, end, -0.5, columns.shape[1] - 0.5), "aspect": "auto", "origin": "lower"}
    colouring.show(ax, columns.T, scale, interpolation="nearest", **place)
    if rows is not None:
        ax.set_yticks(range(len(rows)), list(map(canvas.as_text, rows)), parse_math=False)
    else:
        ax.set_ylabel("channel", fontsize=9)
        ax.locator_params("y", integer=True, min_n_ticks=1)
    canvas.set_title(ax, title)
    colouring.add_bar(ax, scale)
    return canvas.figure_of(ax)


@documented
def slices(
    explanation: Explanation,
    volume: Any = None,
    *,
    axis: int = 0,
    count: int = 6,
    limit: float | None = None,
    cmap: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Evenly spaced slices of a volume's explanation, on one colour scale.

    Args:
        explanation: Values of shape (depth, height, width), or with channels, which are summed.
        volume: The input, to show in grey under them.
        axis: The axis to cut across: 0, 1 or 2.
        count: The most slices.

    Returns:
        The figure.

    Example:
        >>> jtrace.plot.slices(np.arange(64).reshape(4, 4, 4), count=2).savefig("slices.png")
    """
    values, axis = colouring.drawn_values(explanation), checks.count("axis", axis, 0, 2)
    if values.ndim not in (3, 4) or (volume is not None and np.shape(volume)[:3] != values.shape[:3]):
        raise ValueError(f"plot.slices takes one (depth, height, width) volume's values, got shape {values.shape}.")
    values = values.reshape(*values.shape[:3], -1).sum(3)
    grey = None
    if volume is not None:
        grey = np.asarray(volume, np.float32).reshape(*values.shape, -1).mean(3)
        grey = (grey - np.nanmin(grey)) / (np.nanmax(grey) - np.nanmin(grey) or 1)
    count, scale = min(checks.count("count", count), values.shape[axis]), colouring.scale_of(values, limit, cmap)
    (cells,) = canvas.panels(ax, 1, count, 1.7)
    for cell, index in zip(cells, (2 * np.arange(count) + 1) * values.shape[axis] // (2 * count), strict=True):
        colouring.show(cell, values.take(index, axis), scale, None if grey is None else grey.take(index, axis))
        canvas.bare(cell)
        canvas.set_title(cell, f"slice {index}")
    colouring.add_bar(cells[-1], scale)
    return canvas.figure_of(cells[0])
