"""The `methods` and `metrics` arguments of a run, each under its name."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jtrace.core import checks
from jtrace.core.binding import Bound, bind
from jtrace.inputs.reference import Removal
from jtrace.methods import BY_FEATURES, METHODS, configured
from jtrace.metrics.table import DEFAULT_METRICS, METRICS, Metric
from jtrace.runs.measuring import Measures
from jtrace.runs.store.columns import is_reserved

Choice = str | Callable[..., Any] | Metric
Choices = Choice | Sequence[Choice] | Mapping[str, Choice]


def _pairs(kind: str, choices: Choices, table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    listed = choices if isinstance(choices, Mapping | Sequence) and not isinstance(choices, str) else [choices]
    if not listed:
        raise ValueError(f"Give at least one {kind}.")
    taken = set()
    for name, choice in listed.items() if isinstance(listed, Mapping) else ((None, one) for one in listed):
        if isinstance(choice, str):
            name, choice = name or choice, table[checks.choice(kind, choice, table)]
        function = bind(choice.function if isinstance(choice, Metric) else choice).parts()[0]
        name = name or next((known for known, one in table.items() if one is choice), None)
        name = name or getattr(function, "__name__", type(function).__name__)
        if name in taken:
            raise ValueError(f"Two {kind}s are named {name!r}. Pass a dict that gives each its own name.")
        taken.add(name)
        yield name, choice


def _with_the_runs_settings(method: Bound, measures: Measures) -> Bound:
    function = method.parts()[0]
    if function not in METHODS.values():
        return method
    shared: dict[str, Any] = {"batch_size": measures.batch_size, "output": measures.output}
    if function in BY_FEATURES:
        return configured(method, **shared, features=measures.features, reference=measures.reference)
    return configured(
        method, **shared, reference=None if isinstance(measures.reference, Removal) else measures.reference
    )


def named_methods(methods: Choices, measures: Measures) -> dict[str, Bound]:
    """jtrace's own methods get the run's settings, unless they were given their own."""
    return {name: _with_the_runs_settings(bind(one), measures) for name, one in _pairs("method", methods, METHODS)}


def _as_metric(choice: Choice) -> Metric:
    """One of jtrace's functions keeps its needs under other settings, and its direction unless those turn it."""
    if isinstance(choice, Metric):
        return choice
    assert callable(choice)
    function, _, settings = bind(choice).parts()
    known = [metric for metric in METRICS.values() if metric.function is function and metric.curve is None]
    if not known:
        return Metric(choice)
    opposite = "lower" if known[0].better == "higher" else "higher"
    return dataclasses.replace(
        known[0], function=choice, better=opposite if settings.get("direction") == "lerf" else known[0].better
    )


def named_metrics(metrics: Choices | None) -> dict[str, Metric]:
    named = {
        name: _as_metric(one)
        for name, one in _pairs("metric", DEFAULT_METRICS if metrics is None else metrics, METRICS)
    }
    for name in named:
        if is_reserved(name) or not re.fullmatch(r"[^.]+", name) or name == "<lambda>":
            raise ValueError(f"A metric's column cannot be named {name!r}. Pass a dict that gives it another name.")
    return named
