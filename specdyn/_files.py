"""Write a file whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specdyn.errors import SpecdynError


@contextmanager
def replacing(file: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to, which takes the place of `file` if the block ends well."""
    file = Path(file).expanduser()
    try:
        if file.is_dir():
            raise IsADirectoryError("it is a folder")
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".specdyn-") as folder:
            yield (partial := Path(folder, file.name))
            partial.replace(file)
    except OSError as error:
        raise SpecdynError(f"cannot write {file}: {error}") from error
