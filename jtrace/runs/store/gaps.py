"""Records of what a run could not do: examples that it could not read, and maps or regions that it could not find."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jtrace.core.files import write_text
from jtrace.runs.data.example import digest

Record = dict[str, Any]


def _records(folder: Path) -> list[Record]:
    return [json.loads(path.read_bytes()) for path in sorted(folder.glob("[0-9]*.json"))]


def write_skipped(folder: Path, record: Record) -> Path:
    path = folder / "skipped" / f"{record['position']:09d}.json"
    write_text(path, json.dumps(record))
    return path


def replace_skipped(folder: Path, records: Sequence[Record]) -> None:
    kept = {write_skipped(folder, record) for record in records}
    for path in set((folder / "skipped").glob("[0-9]*.json")) - kept:
        path.unlink()


def read_skipped(folder: Path, table: pd.DataFrame) -> list[Record]:
    """The examples that could not be read, unless a later run could."""
    done = set(table["position"])
    return [record for record in _records(folder / "skipped") if record["position"] not in done]


def write_missing(folder: Path, record: Record) -> None:
    """The record has the `method` whose map is missing, or the `metric` whose region is."""
    name = digest(record.get("method", "").encode())
    write_text(folder / "missing" / f"{record['position']:09d}-{name}.json", json.dumps(record))


def read_missing(folder: Path, table: pd.DataFrame) -> list[Record]:
    """The maps and regions that could not be used, unless a later run could."""
    records = _records(folder / "missing")
    have = set(zip(table["image"], table["method"], strict=True))
    for metric in {record["metric"] for record in records if "metric" in record} & set(table):
        have |= {(image, f"region for {metric}") for image in table["image"][table[metric].notna()]}
    return [one for one in records if (one["image"], one.get("method") or f"region for {one['metric']}") not in have]
