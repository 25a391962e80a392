"""Keep finished parts of an experiment, so that running it again goes on from there."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd
from filelock import FileLock


def made_once(path: Path, write: Callable[[Path], object]) -> Path:
    """The file or folder that `write` makes, whole, however many processes ask for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_whole(path, write)
    return path


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    write(partial_path := path.with_suffix(".partial"))
    partial_path.replace(path)


def kept(file: Path, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    def write(target: Path) -> None:
        print(f"computing {file.stem}", flush=True)
        compute().to_csv(target, index=False)

    return pd.read_csv(made_once(file, write))
