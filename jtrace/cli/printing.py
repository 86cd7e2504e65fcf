"""What the commands print: results on standard output, and the rest on standard error."""

import json
import math
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jtrace.core.text import printable

if TYPE_CHECKING:
    from jtrace.runs.report.page import Report

_SHOWN_SKIPS = 10
_SHOWN_CHARACTERS, _SHOWN_WORDS = 100, 5


def _line(text: str, file: Any = None) -> None:
    print(printable(text), file=file, flush=True)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for column, name in enumerate(header):
        table.add_column(Text(name), justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def error(cause: Exception) -> None:
    _line(f"error: {cause}", sys.stderr)


def devices(rank: int, processes: int, own: Sequence[Any]) -> None:
    kinds = ", ".join(f"{device.device_kind} {device.id}" for device in own)
    _line(f"Process {rank + 1} of {processes} runs on: {kinds}", sys.stderr)


def settings(methods: Mapping[str, Any], quick: bool) -> None:
    from jtrace.runs.store.manifest import describe

    for name, method in methods.items():
        shown = {
            key: value
            for key, value in describe(method).items()
            if key not in ("function", "revision") and value is not None
        }
        _line(f"{name}: " + ", ".join(f"{key}={_brief(value)}" for key, value in shown.items()), sys.stderr)
    if quick:
        _line("This is a quick look. Pass --full for the methods' full effort.", sys.stderr)


def _brief(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        return _brief(value[-1])
    return value.get("type", value.get("function")) if isinstance(value, dict) else value


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(facts: dict[str, Any]) -> None:
    print(json.dumps(_finite(facts)), flush=True)


def _result(facts: dict[str, Any], header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    prediction = f"{facts['predicted_label']} (class {facts['prediction']}, p = {facts['predicted_probability']:.3f})"
    _line(f"{facts.get('image') or textwrap.shorten(facts['text'], _SHOWN_CHARACTERS)}: predicted {prediction}")
    if facts["target"] != facts["prediction"]:
        _line(f"Explaining {facts['label']} (class {facts['target']}, p = {facts['probability']:.3g})")
    _table(header, rows)
    _line(f"Wrote {facts['figure']} and {facts['arrays']}")


def explanation(facts: dict[str, Any]) -> None:
    rows = [
        [name, scores["by"], *(f"{scores[key]:.3f}" for key in ("lerf", "morf", "le-mo"))]
        for name, scores in facts["methods"].items()
    ]
    header = ["Method", "By", "LeRF ↑", "MoRF ↓", "Le-Mo ↑"]
    if "words" in facts:
        header.append("Most important")
        for row, scores in zip(rows, facts["methods"].values(), strict=True):
            ranked = sorted(zip(scores["word_values"], facts["words"], strict=True), reverse=True)
            row.append(" ".join(word for _, word in ranked[:_SHOWN_WORDS]))
    _result(facts, header, rows)


def sanity(facts: dict[str, Any]) -> None:
    columns = {
        f"{name} {measure}": values for name, scores in facts["methods"].items() for measure, values in scores.items()
    }
    rows = [
        [layer, *(f"{values[row]:.2f}" for values in columns.values())] for row, layer in enumerate(facts["layers"])
    ]
    _result(facts, ["Layer", *columns], rows)


def report(result: Report) -> None:
    from jtrace.runs.report.formats import flat_header, full_title

    for note in result.notes:
        _line(note)
    for record in result.skipped[:_SHOWN_SKIPS]:
        _line(f"Skipped {record['image']}: {record['reason']}")
    for record in result.missing[:_SHOWN_SKIPS]:
        _line(f"No {'map' if 'method' in record else 'region'} for {record['image']}: {record['reason']}")
    for table in result.tables:
        print(f"\n{full_title(table)}")
        _table(flat_header(table), [[cell.text for cell in row] for row in table.rows])
    print()
    _line(f"Wrote {result.stem}.html, .csv, .md and .tex, and the figures as PDF")
