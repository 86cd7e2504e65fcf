"""A user's functions and saved maps, as a command line names them."""

import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jtrace


def is_own(name: str) -> bool:
    return ":" in name


def imported(name: str) -> tuple[str, Any]:
    """The function MODULE:FUNCTION, with its name. The module may lie in the present folder."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module, _, function = name.partition(":")
    try:
        found = pkgutil.resolve_name(f"{module.removesuffix('.py').replace('/', '.')}:{function}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Could not import {name}: {error}") from error
    if not callable(found) and not isinstance(found, jtrace.Metric):
        raise ValueError(f"{name} is a {type(found).__name__}, not a function.")
    return function, found


def saved(option: str) -> tuple[str, Any]:
    name, _, folder = option.partition("=")
    if not name or not folder:
        raise ValueError(f"--maps-from takes NAME=FOLDER, got {option!r}.")
    return name, jtrace.saved_maps(folder)


def without_clashes(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, one in pairs:
        if named.setdefault(name, one) is not one:
            raise ValueError(f"{name!r} is given twice. Give each its own name.")
    return named


def metrics(names: Sequence[str]) -> dict[str, Any]:
    return without_clashes(
        [imported(name) if is_own(name) else (name.replace("-", "_"),) * 2 for name in dict.fromkeys(names)]
    )
