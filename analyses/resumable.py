"""Keep finished parts of an experiment, so that running it again goes on from there."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd


def kept(file: Path, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    if not file.exists():
        print(f"computing {file.stem}", flush=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        compute().to_csv(partial_file := file.with_suffix(".partial"), index=False)
        partial_file.replace(file)
    return pd.read_csv(file)
