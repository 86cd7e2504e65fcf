"""Who may write to a run's folder. The system drops a dead process's locks, so none goes stale.

Process r of n takes the examples whose position is r modulo n. Processes that agree on n and differ in r
cannot write the same row, and no others run together. The processes of one job do not rely on these locks,
which some file systems keep to each host.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

FOLDER = ".locks"


def guard(folder: Path) -> FileLock:
    """Held while files that all processes share are changed."""
    return FileLock(folder / FOLDER / "guard")


def _is_held(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True


def _shares(folder: Path) -> list[Path]:
    return list((folder / FOLDER).glob("share-*"))


@contextlib.contextmanager
def claim(folder: Path, rank: int, processes: int) -> Iterator[None]:
    """Holds one process's share of the examples."""
    own = folder / FOLDER / f"share-{rank}-of-{processes}"
    own.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        with guard(folder):
            busy = list(filter(_is_held, _shares(folder)))
            if any(path == own or not path.name.endswith(f"-of-{processes}") for path in busy):
                raise OSError(f"Another run is writing to {folder}. Wait for it, or use another folder.")
            held.enter_context(FileLock(own))
        yield
