"""Finding the file that belongs to an example, in a folder beside the data."""

import collections
import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath


class NamedFiles:
    """For the example dog/1.jpg and the suffix .npy: dog/1.jpg.npy, dog/1.npy, 1.jpg.npy or 1.npy.

    A path counts only if no other example could mean it too.
    """

    def __init__(self, folder: str | os.PathLike[str], suffixes: Sequence[str], names: Iterable[str] = ()) -> None:
        self.folder, self.suffixes = Path(folder).expanduser(), suffixes
        if not self.folder.is_dir():
            raise FileNotFoundError(f"{folder} is not a folder.")
        self._claims = collections.Counter(stem for name in names for stem in self._stems(name))

    @staticmethod
    def _stems(name: str) -> list[str]:
        path = PurePosixPath(name)
        stays_inside = not path.is_absolute() and ".." not in path.parts
        whole = [name, str(path.with_suffix(""))] if stays_inside else []
        return list(dict.fromkeys([*whole, path.name, path.stem]))

    def find(self, name: str) -> Path:
        for stem in self._stems(name):
            for path in (self.folder / f"{stem}{suffix}" for suffix in self.suffixes):
                if not path.is_file():
                    continue
                if self._claims[stem] > 1:
                    raise ValueError(f"{stem}{path.suffix} fits several examples; name it {name}{path.suffix}")
                return path
        raise ValueError(f"there is no {PurePosixPath(name).stem}{' or '.join(self.suffixes)} in {self.folder.name}")
