"""The one writer of a store. Chunks go first; replacing the commit file makes them part of it."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy
import torch
from filelock import FileLock, Timeout

import specdyn
from specdyn.errors import StoreError, listing
from specdyn.recording.chunks import PARTIAL, write_atomically
from specdyn.recording.layout import Layout
from specdyn.recording.store import (
    CHECKPOINT_FOLDER,
    COMMIT_FILE,
    CREATING_MARK,
    Checkpoint,
    Store,
    file_checksum,
    lost_its_commit,
)

_LOCK_FILE = ".writer.lock"
_LIBRARIES = (specdyn, torch, np, scipy)

SaveWeights = Callable[[Path], None]


class StoreWriter:
    """Creates or resumes the store at `path`, and holds its lock until `close`."""

    def __init__(
        self,
        path: Path,
        layout: Layout,
        skipped: dict[str, str],
        resume: bool,
        assumed: Mapping[str, str] | None = None,
    ) -> None:
        self._path = path
        self._store: Store | None = None
        self._lock = FileLock(path / _LOCK_FILE, timeout=0, thread_local=False)
        with self._writing():
            self._refuse_foreign_folder()
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise StoreError(f"another recorder is writing to {path}; close it first") from None
            try:
                if not (path / COMMIT_FILE).exists():
                    versions = {lib.__name__: str(lib.__version__) for lib in _LIBRARIES}
                    empty = Store(path, layout, layout.empty_arrays(path), skipped, versions)
                    self._create(replace(empty, assumed=dict(assumed or {})))
                elif resume:
                    self._resume(layout)
                else:
                    raise StoreError(
                        f"{path} already holds a run; pass resume=True to continue it, "
                        "or choose another path"
                    )
            except BaseException:
                self._lock.release()
                raise

    @property
    def store(self) -> Store:
        """The last commit."""
        if self._store is None:
            self._store = Store.open(self._path)
        return self._store

    @property
    def last_step(self) -> int | None:
        return int(self._last_row("step")) if self.store.rows else None

    def last_metrics(self) -> dict[str, float]:
        return dict(zip(self.store.metric_names, self._last_row("metrics"), strict=True))

    def last_row_has_weights(self) -> bool:
        newest = self.store.checkpoints[-1:]
        return any(kept.row == self.store.rows - 1 and kept.step is not None for kept in newest)

    def append(
        self,
        step: int,
        row: Mapping[str, np.ndarray],
        metrics: Mapping[str, float],
        save: SaveWeights | None,
    ) -> None:
        """Commit one snapshot, together with its weights if `save` is given."""
        store = self.store
        names, values = self._metric_row(metrics)
        row = {**row, "step": np.array(step), "metrics": values}
        with self._writing():
            grown = {name: store.arrays[name].appended(row[name]) for name in row}
            store = replace(store, arrays=store.arrays | grown, metric_names=names)
            self._commit(self._with_checkpoint(store, step, save) if save else store)

    def add_metrics(self, metrics: Mapping[str, float]) -> None:
        """Give the last row the metrics that it lacks. No number that was committed changes."""
        known = {name: x for name, x in self.last_metrics().items() if not np.isnan(x)}
        store, (names, values) = self.store, self._metric_row({**metrics, **known})
        array = store.arrays["metrics"]
        with self._writing():
            rewritten = replace(array, shape=(store.rows - 1, array.shape[1])).appended(values)
            arrays = store.arrays | {"metrics": rewritten}
            self._commit(replace(store, arrays=arrays, metric_names=names))

    def keep(self, step: int | None, save: SaveWeights) -> None:
        """Commit weights that go with the last row."""
        with self._writing():
            self._commit(self._with_checkpoint(self.store, step, save))

    def close(self) -> None:
        try:
            with self._writing():
                self._write_separate_metadata(self.store)
        finally:
            self._lock.release()

    def _metric_row(self, metrics: Mapping[str, float]) -> tuple[tuple[str, ...], np.ndarray]:
        names = tuple(dict.fromkeys([*self.store.metric_names, *metrics]))
        return names, np.array([metrics.get(name, np.nan) for name in names])

    def _last_row(self, name: str) -> np.ndarray:
        return self.store.arrays[name].read(np.array([self.store.rows - 1]))[0]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot write the run at {self._path}: {error}") from error

    def _refuse_foreign_folder(self) -> None:
        path = self._path
        # One listing, as another recorder may be creating the store at this moment.
        names = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
        if names & {COMMIT_FILE, CREATING_MARK}:
            return
        if lost_its_commit(path):
            Store.open(path)  # raises, naming the damage
        if names - {_LOCK_FILE} or path.is_file():
            raise StoreError(f"{path} is neither a run nor an empty folder; choose another path")

    def _create(self, store: Store) -> None:
        # The mark tells a creation that was cut short from a run that lost its commit file.
        (self._path / CREATING_MARK).touch()
        for array in store.arrays.values():
            array.folder.mkdir(exist_ok=True)
        for name, values in store.layout.coordinates().items():
            store.arrays[name].write_vector(values)
        self._write_separate_metadata(store)
        self._commit(store)
        (self._path / CREATING_MARK).unlink()

    def _resume(self, layout: Layout) -> None:
        store = self.store
        for array in store.arrays.values():
            array.check_present()
        if differences := layout_differences(store.layout, layout):
            raise StoreError(f"cannot resume {self._path}: {listing(differences, most=3)}")
        (self._path / CREATING_MARK).unlink(missing_ok=True)
        for array in store.arrays.values():
            array.folder.mkdir(exist_ok=True)
            array.trim()
        for pattern in (f"*{PARTIAL}", ".tmp*"):  # ours, and safetensors' own
            for file in (self._path / CHECKPOINT_FOLDER).glob(pattern):
                file.unlink()

    def _with_checkpoint(self, store: Store, step: int | None, save: SaveWeights) -> Store:
        # The serial number keeps a repeated step from overwriting the weights kept before.
        label = "last" if step is None else f"step-{step}"
        file = self._path / CHECKPOINT_FOLDER / f"{len(store.checkpoints):04d}-{label}.safetensors"
        file.parent.mkdir(exist_ok=True)
        partial = file.with_suffix(PARTIAL)
        try:
            save(partial)
            shutil.copymode(self._path / COMMIT_FILE, partial)  # safetensors makes it private
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
        checkpoint = Checkpoint(store.rows - 1, step, file.name, file_checksum(file))
        return replace(store, checkpoints=(*store.checkpoints, checkpoint))

    def _commit(self, store: Store) -> None:
        self._store = None  # if Ctrl-C lands in here, only the disk knows whether it committed
        consolidated = {"zarr_consolidated_format": 1, "metadata": store.documents()}
        write_atomically(self._path / COMMIT_FILE, json.dumps(consolidated).encode())
        self._store = store

    def _write_separate_metadata(self, store: Store) -> None:
        """For tools that ignore consolidated metadata. Too slow to repeat at every snapshot."""
        for name, document in store.documents().items():
            write_atomically(self._path / name, json.dumps(document).encode())


def layout_differences(stored: Layout, given: Layout) -> list[str]:
    differences = [
        f"it was recorded with {option}={getattr(stored, option)!r}, not {getattr(given, option)!r}"
        for option in ("top_k", "values", "matrix")
        if getattr(stored, option) != getattr(given, option)
    ]
    old, new = ({layer.name: layer for layer in layout.layers} for layout in (stored, given))
    for name in old | new:
        if name not in new:
            differences.append(f"layer {name!r} is in the run but not among this model's layers")
        elif name not in old:
            differences.append(f"layer {name!r} is not in the run")
        elif old[name].weight_shape != new[name].weight_shape or old[name].shape != new[name].shape:
            shapes = f"{old[name].weight_shape} in the run and {new[name].weight_shape}"
            differences.append(f"layer {name!r} has shape {shapes} in this model")
        elif old[name].has_bias != new[name].has_bias:
            differences.append(f"layer {name!r} has a bias in only one of the run and this model")
        elif new[name].dtype == "float64" != old[name].dtype:
            differences.append(f"layer {name!r} was {old[name].dtype}, too narrow for float64")
    return differences
