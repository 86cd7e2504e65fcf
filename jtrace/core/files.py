"""Where results may go, and writing a file so that it is either whole or absent."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

UNFINISHED = ".unfinished-"  # readers of Parquet folders pass over names that start with a dot
_LEFTOVER_SECONDS = 24 * 3600


def local_folder(out: str | os.PathLike[str]) -> Path:
    """The folder to write to. `Path` would turn gs://bucket/run into a local folder "gs:"."""
    if scheme := re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/", os.fspath(out)):
        raise ValueError(
            f"{os.fspath(out)} is a {scheme[1]} address, and jtrace writes only to folders. Mount it, as gcsfuse does "
            "for a bucket, and pass the mounted path."
        )
    return Path(out).expanduser()


def remove_leftovers(folder: Path) -> None:
    """Deletes the unfinished files of killed runs. A recent one may be another host's, which is still at work."""
    for path in folder.rglob(f"{UNFINISHED}*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _LEFTOVER_SECONDS:
                path.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(UNFINISHED + uuid.uuid4().hex)
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror or error}. What was saved before is intact.") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
