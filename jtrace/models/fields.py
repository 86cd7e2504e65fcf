"""Checking what a model's configuration files say."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jtrace.core import checks

MOST_CLASSES = 2**18
LONGEST_SIDE = 4096


class NotBundled(ValueError):
    """The files may be sound, but they are of a network that jtrace has no Flax version of."""


def numbers(name: str, values: Any, count: int, low: float, high: float) -> tuple[Any, ...]:
    """A field's numbers, if there are `count` of them within the limits."""
    listed = list(values) if isinstance(values, list | tuple) else [values]
    if len(listed) != count or not all(isinstance(one, int | float) and low <= one <= high for one in listed):
        what = "a number" if count == 1 else f"{count} numbers"
        raise ValueError(f"{name} must be {what} from {low:g} to {high:g}, got {values!r:.60}")
    return tuple(listed)


def colour_statistics(mean: Any, std: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return numbers("mean", mean, 3, -1e3, 1e3), numbers("std", std, 3, 1e-4, 1e3)


def class_count(value: Any) -> int:
    return checks.count("num_classes", value, most=MOST_CLASSES)


def require(settings: dict[str, Any], **wanted: Any) -> None:
    """Raises if a field is there and has another value than the bundled network assumes."""
    if changed := [
        f"{name}={settings[name]!r:.40}" for name in wanted if settings.get(name, wanted[name]) != wanted[name]
    ]:
        raise NotBundled(f"its settings change the architecture: {', '.join(changed)}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any fault in a configuration into an error that names the file."""
    try:
        yield
    except NotBundled as error:
        raise NotBundled(
            f"{path} is of no bundled network: {error}. With the torch extra, jtrace.models.load_torch takes it."
        ) from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a configuration that jtrace can load: {cause}") from error
