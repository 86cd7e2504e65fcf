"""A report on one run or several: its tables as files, its figures as PDF, and one self-contained page."""

import collections
import importlib.resources
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from jtrace.core.files import local_folder, replacing, write_text
from jtrace.methods import METHODS
from jtrace.runs.report import figures, formats, statistics
from jtrace.runs.report.examples import data_url, examples_of
from jtrace.runs.report.run import Run
from jtrace.runs.report.tables import Table, tables_of
from jtrace.runs.store import locks

Folder = str | os.PathLike[str]


class Report(NamedTuple):
    """What `report` found.

    Attributes:
        summary: The means and the paired differences, as in the CSV file.
        notes: What they cover: the model, the data, the sample and the protocol.
        skipped: The examples that could not be read.
        missing: The saved maps and the regions that could not be used.
        tables: The same numbers as text.
        stem: The path of its files, without their suffixes.
    """

    summary: pd.DataFrame
    notes: list[str]
    skipped: list[dict[str, Any]]
    missing: list[dict[str, Any]]
    tables: list[Table]
    stem: Path

    def __repr__(self) -> str:
        return "\n".join([f"Report in {self.stem}.html", *self.notes])


def _load(folders: Sequence[Folder]) -> list[Run]:
    """Runs of one model are told apart by their folders."""
    runs = [Run.load(local_folder(folder)) for folder in folders]
    models = collections.Counter(run.model for run in runs)
    for run in (run for run in runs if models[run.model] > 1):
        run.title = f"{run.model} ({run.folder.absolute().name})"
    titles = collections.Counter(run.title for run in runs)
    for number, run in enumerate(runs, 1):
        run.title += f" {number}" if titles[run.title] > 1 else ""
    return runs


def _methods(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.methods))


def _focus(runs: list[Run], against: str | None) -> str:
    if against is None:
        own = (name for run in runs for name in run.methods if run.manifest["methods"][name]["function"] not in METHODS)
        return next(own, runs[0].methods[0])
    if against not in _methods(runs):
        raise ValueError(f"There is no method {against!r} to set against the rest: {', '.join(_methods(runs))}.")
    return against


def _summarize(runs: list[Run], against: str, out: Folder | None) -> Report:
    summary = pd.concat([statistics.summarize(run, against) for run in runs], ignore_index=True)
    notes = [note if len(runs) == 1 else f"{run.title}: {note}" for run in runs for note in run.notes()]
    skipped, missing = ([record for run in runs for record in getattr(run, kind)] for kind in ("skipped", "missing"))
    stem = (runs[0].folder if out is None else local_folder(out)) / ("report" if len(runs) == 1 else "comparison")
    return Report(summary, notes, skipped, missing, tables_of(runs, summary), stem)


def summarize(folder: Path) -> Report:
    """What `report` returns for one run, without writing anything."""
    runs = _load([folder])
    return _summarize(runs, _focus(runs, None), None)


def _as_url(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="png")
    return data_url("png", file.getvalue())


def report(folder: Folder, *others: Folder, against: str | None = None, out: Folder | None = None) -> Report:
    """Writes a run's tables as report.csv, .md and .tex, its figures as PDF, and all of it as report.html.

    Args:
        folder: A run's folder. It need not be finished.
        others: More runs, each of which gets a block of columns. The files are then named comparison.
        against: The method that is set against each other one. The default is the first of your own, or the first.
        out: The folder to write to; by default that of the first run.

    Returns:
        The `summary` as a table, with `notes` and the lists of what was `skipped` or `missing`.

    Example:
        >>> _ = jtrace.evaluate(model, x[None], "gradient", "one", metrics="sparseness")
        >>> jtrace.report("one").summary["metric"].tolist()
        ['sparseness']
    """
    runs = _load([folder, *others])
    methods, against = _methods(runs), _focus(runs, against)
    result = _summarize(runs, against, out)
    drawn = {"scores": figures.mean_scores(runs, methods, result.summary), "curves": figures.mean_curves(runs, methods)}
    template = (importlib.resources.files("jtrace.runs.report") / "report.html.jinja").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        report=result,
        figures={name: _as_url(figure) for name, figure in drawn.items() if figure},
        runs=[(one, examples_of(one, against), json.dumps(one.manifest, indent=2, ensure_ascii=False)) for one in runs],
    )
    texts = {
        "csv": formats.as_csv(result.summary),
        "md": formats.as_markdown(result.tables, result.notes),
        "tex": formats.as_latex(result.tables, result.notes),
        "html": page,
    }
    with locks.guard(result.stem.parent):
        for suffix, text in texts.items():
            write_text(result.stem.with_suffix(f".{suffix}"), text)
        for name, figure in (pair for pair in drawn.items() if pair[1]):
            with replacing(result.stem.with_name(f"{result.stem.name}-{name}.pdf")) as file:
                figure.savefig(file, format="pdf")  # type: ignore[union-attr]
    return result
