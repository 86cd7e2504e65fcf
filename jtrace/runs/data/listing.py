"""The files in a folder of data."""

import collections
import os
from pathlib import Path, PurePosixPath

_SUFFIXES = (
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
)  # fmt: skip


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _SUFFIXES


def list_files(folder: Path) -> list[str]:
    """Every file's path within the folder, in order, without hidden files and macOS's archive debris.

    Links to folders are followed last, and only to places that are not listed yet and do not hold this folder.
    """
    names: list[str] = []
    visited = {str(parent) for parent in folder.resolve().parents}
    starts = collections.deque([str(folder)])
    while starts:
        for parent, folders, files in os.walk(starts.popleft()):
            if (real := os.path.realpath(parent)) in visited:
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
            starts += [path for name in folders if os.path.islink(path := os.path.join(parent, name))]
            prefix = PurePosixPath(Path(parent).relative_to(folder).as_posix())
            names += [str(prefix / name) for name in files if not name.startswith(".")]
    return sorted(names)
