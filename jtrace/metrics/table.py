"""Every metric that a run can have a column of: its name, its direction and what it needs."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jtrace.core import checks
from jtrace.metrics.curves import deletion, insertion, road
from jtrace.metrics.faithfulness import faithfulness_correlation, infidelity
from jtrace.metrics.normalized import score_explanation
from jtrace.metrics.sensitivity import sensitivity
from jtrace.metrics.shapes import mass_inside, pointing_game, sparseness


@dataclasses.dataclass(frozen=True)
class Metric:
    """A metric for `evaluate`.

    Args:
        function: It returns a number or a `Curve`, whose area counts.
        better: "higher" or "lower". Without it, reports mark no best method.
        needs: What `function` is called with. "model": `(model, x, explanation, target, key=key)`. "method":
            `(method, model, x, target, key=key)`. "region": `(explanation, mask)`. "explanation": `(explanation)`.
        curve: For a function that returns a `Trajectory`, 0 takes its LeRF curve and 1 its MoRF curve.

    Example:
        >>> peak = jtrace.Metric(lambda explanation: abs(explanation.values).max(), "lower", needs="explanation")
        >>> float(peak.function(jtrace.Attribution(jnp.array([1.0, -2.0]), 0)))
        2.0
    """

    function: Callable[..., Any]
    better: str | None = None
    needs: str = "model"
    curve: int | None = None

    def __post_init__(self) -> None:
        checks.choice("needs", self.needs, ["model", "method", "region", "explanation"])
        if self.better is not None:
            checks.choice("better", self.better, ["higher", "lower"])


METRICS = {
    "insertion": Metric(insertion, "higher"),
    "deletion": Metric(deletion, "lower"),
    "lerf": Metric(score_explanation, "higher", curve=0),
    "morf": Metric(score_explanation, "lower", curve=1),
    "road": Metric(road, "lower"),
    "infidelity": Metric(infidelity, "lower"),
    "faithfulness_correlation": Metric(faithfulness_correlation, "higher"),
    "sensitivity": Metric(sensitivity, "lower", "method"),
    "sparseness": Metric(sparseness, "higher", "explanation"),
    "pointing_game": Metric(pointing_game, "higher", "region"),
    "mass_inside": Metric(mass_inside, "higher", "region"),
}
"""Every metric, by the name of its column."""
DEFAULT_METRICS = ("insertion", "deletion", "lerf", "morf")
