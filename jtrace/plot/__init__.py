"""Figures. Each function draws into `ax` if it gets one, and returns the Matplotlib figure."""

from jtrace.plot.lines import area, convergence, curves, paths
from jtrace.plot.maps import heatmap, heatmaps, sanity
from jtrace.plot.sequences import animation, sequence
from jtrace.plot.sheets import comparison, overview
from jtrace.plot.signals import signal, slices, strip
from jtrace.plot.texts import words

__all__ = [
    "animation", "area", "comparison", "convergence", "curves", "heatmap", "heatmaps", "overview", "paths",
    "sanity", "sequence", "signal", "slices", "strip", "words",
]  # fmt: skip
