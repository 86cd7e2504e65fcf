"""A report's tables as CSV, Markdown and LaTeX, in which users' names stay text."""

import re
from collections.abc import Sequence

import pandas as pd

from jtrace.core.text import printable
from jtrace.runs.report.tables import Cell, Table

_NAME_COLUMNS = ("method", "minus", "metric", "run", "model", "data", "protocol")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "±": r"$\pm$", "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
}  # fmt: skip


def as_csv(summary: pd.DataFrame) -> str:
    # A spreadsheet would run a name that starts like a formula.
    names = {
        name: summary[name].map(printable).str.replace(r"^(?=\s*[=+\-@])", "'", regex=True) for name in _NAME_COLUMNS
    }
    return summary.assign(**names).to_csv(index=False, float_format="%.6g")


def flat_header(table: Table) -> list[str]:
    """For a format without headings over several columns. With one block, the notes name it."""
    blocks = [name for name, span in table.blocks for _ in range(span)]
    first, *others = table.header
    return table.header if len(table.blocks) == 1 else [first, *map("{}: {}".format, blocks, others, strict=True)]


def full_title(table: Table) -> str:
    return f"{table.blocks[0][0]}: {table.title}" if len(table.blocks) == 1 else table.title


def _markdown_text(text: str) -> str:
    plain = printable(text).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"([\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", plain)


def _markdown_cell(cell: Cell) -> str:
    return f"**{_markdown_text(cell.text)}**" if cell.is_best else _markdown_text(cell.text)


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    blocks = list(map(_markdown_text, notes))
    for table in tables:
        header = list(map(_markdown_text, flat_header(table)))
        lines = [header, ["---", *["---:"] * (len(header) - 1)], *(map(_markdown_cell, row) for row in table.rows)]
        blocks += [f"## {_markdown_text(full_title(table))}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(blocks) + "\n"


def _latex_text(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX))


def _latex_cell(cell: Cell) -> str:
    """The interval is set small, so that a table of many metrics fits a page."""
    mean, _, interval = (
        cell.text.rpartition(" ± ") if re.fullmatch(r"[-+.e\d]+ ± [-+.e\d]+", cell.text) else (cell.text, "", "")
    )
    text = re.sub(r"^-(?=\d)", "$-$", _latex_text(mean))
    text = rf"\textbf{{{text}}}" if cell.is_best else text
    return rf"{text}\,{{\tiny$\pm${interval}}}" if interval else text


def _tabular(table: Table) -> str:
    blocks = ["", *(rf"\multicolumn{{{span}}}{{c}}{{{_latex_text(name)}}}" for name, span in table.blocks)]
    above, header, *rows = (
        " & ".join(cells) + r" \\"
        for cells in (blocks, map(_latex_text, table.header), *(map(_latex_cell, row) for row in table.rows))
    )
    begin = (
        r"{\small\setlength{\tabcolsep}{4pt}\begin{tabular}{l" + "|".join("r" * span for _, span in table.blocks) + "}"
    )
    return "\n".join(
        [f"% {table.title}", begin, r"\hline", above, header, r"\hline", *rows, r"\hline", r"\end{tabular}}"]
    )


def as_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """It needs no package."""
    titled = [
        rf"\noindent {_latex_text(table.title)}\par\nopagebreak" + f"\n\\noindent{_tabular(table)}" for table in tables
    ]
    caption = r"\noindent{\footnotesize " + " ".join(map(_latex_text, notes)) + r"\par}"
    return "\n\\par\\medskip\n\n".join([titled[0], caption, *titled[1:]]) + "\n"
