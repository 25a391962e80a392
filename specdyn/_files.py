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
        if file.exists() and not file.is_file():
            raise OSError("it is a folder or a device, not a file")
        target = file.resolve()  # a link stays a link
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".specdyn-") as folder:
            yield (partial := Path(folder, file.name))
            partial.replace(target)
    except OSError as error:
        raise SpecdynError(f"cannot write {file}: {error}") from error
