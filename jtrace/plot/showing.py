"""New figures that `plt.show()` and notebooks know of."""

import collections
import threading
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

MOST_OPEN = 16
"""Pyplot keeps every figure alive, so all but this many of jtrace's are closed. They can still be saved."""
_open: collections.deque[Figure] = collections.deque()


def _shows_inline() -> bool:
    """Whether a notebook shows, and then closes, all open figures at the end of each cell."""
    return "inline" in plt.get_backend()


class _ShownOnce(Figure):
    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """A figure that is a cell's value is shown as that, and must not be shown again at the cell's end."""
        if _shows_inline():
            plt.close(self)
        return {}


def new_figure(size: tuple[float, float]) -> Figure:
    settings: Any = {"figsize": size, "dpi": 150, "layout": "constrained"}
    if threading.current_thread() is not threading.main_thread():  # only that one may open windows
        return Figure(**settings)
    if _shows_inline():
        return plt.figure(FigureClass=_ShownOnce, **settings)
    if len(_open) == MOST_OPEN:
        plt.close(_open.popleft())
    _open.append(plt.figure(**settings))
    return _open[-1]
