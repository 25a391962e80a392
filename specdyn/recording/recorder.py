"""Snapshot a model's spectra while it trains."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import scipy
import torch
from torch import nn

import specdyn
from specdyn._checks import one_of, real_array, whole_number
from specdyn.errors import SpecdynError, SpecdynWarning, listing
from specdyn.recording.layout import LayerInfo, Layout
from specdyn.recording.writer import StoreWriter
from specdyn.spectra.decompose import Values, decompose_all
from specdyn.weights import checkpoints
from specdyn.weights.discovery import find_layers
from specdyn.weights.fingerprint import Fingerprint
from specdyn.weights.layer import Layer

_KEEP_LAST_BYTES = 10**9


class Recorder:
    """Records each layer's singular values, leading vectors and bias into a run on disk.

    Recording never changes training. A snapshot that has returned survives the process being
    killed, and `open_run` can read the run while it is being written.

    Args:
        model: any PyTorch module, wrapped or not.
        path: a new or empty folder, or a run to resume.
        top_k: vector pairs to keep for each layer.
        layers: names or globs; by default every matrix.
        every: `step()` takes a snapshot at each multiple of this.
        values: "all" singular values, or only the "top" `top_k`.
        checkpoint_every: keep the weights at each multiple of this step, or else at the first
            snapshot past it.
        resume: continue the run at `path`, or start one if there is none.
        start_step: where `step()` counts from; by default 0, or a resumed run's last step.
        keep_last: keep the weights on closing; by default, for models under 1 GB.
    """

    def __init__(
        self,
        model: nn.Module,
        path: str | os.PathLike[str],
        top_k: int = 4,
        layers: str | Iterable[str] | None = None,
        every: int = 100,
        values: Values = "all",
        checkpoint_every: int | None = None,
        resume: bool = False,
        *,
        start_step: int | None = None,
        keep_last: bool | None = None,
    ) -> None:
        top_k = whole_number("top_k", top_k, 1)
        one_of("values", values, ("all", "top"))
        self._every = whole_number("every", every, 1)
        if checkpoint_every is not None:
            checkpoint_every = whole_number("checkpoint_every", checkpoint_every, 1)
        if start_step is not None:
            start_step = whole_number("start_step", start_step, 0)
        found, self.skipped = find_layers(model, layers)
        if (checkpoint_every or keep_last) and (reason := checkpoints.saving_obstacle(model)):
            raise SpecdynError(f"this model's weights cannot be kept: {reason}")

        self.path = Path(path).expanduser().absolute()
        self._model, self._values = model, values
        self._checkpoint_every, self._keep_last = checkpoint_every, keep_last
        self._save = partial(checkpoints.save_weights, model)
        layout = Layout(tuple(map(_describe, found)), top_k, values)
        versions = {lib.__name__: str(lib.__version__) for lib in (specdyn, torch, np, scipy)}
        self._writer = StoreWriter(self.path, layout, self.skipped, versions, resume)
        self._closed = False

        # A resumed run keeps its own order of layers.
        by_name = {layer.name: layer for layer in found}
        self._layers = [by_name[info.name] for info in self._writer.store.layout.layers]
        self._count = (self._writer.last_step or 0) if start_step is None else start_step
        self._unrecorded_metrics: dict[str, Any] | None = None
        self._last_seen: Fingerprint | None = None
        self._reported: set[str] = set()

    @property
    def current_step(self) -> int:
        """Where the count of `step()` stands."""
        return self._count

    def step(self, metrics: Mapping[str, Any] | None = None) -> bool:
        """Count one training step, and take a snapshot if one is due. Returns whether it was.

        Tensors among the metrics are read only for a snapshot, so other steps never wait for a GPU.
        """
        self._require_open()
        self._count += 1
        periods = (self._every, self._checkpoint_every or self._every)
        if all(self._count % period for period in periods):
            self._unrecorded_metrics = _detached(metrics)
            return False
        self.snapshot(self._count, metrics)
        return True

    def snapshot(self, step: int | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Record the model now.

        Args:
            step: by default `current_step`. Repeating the last step replaces its snapshot and adds
                to its metrics. Only the first snapshot of a resumed run may go further back.
            metrics: numbers by name. The names may differ between snapshots.
        """
        self._require_open()
        step = self._count if step is None else whole_number("step", step, 0)
        numbers, previous = _numbers(metrics), self._writer.last_step
        if self._last_seen is not None and previous is not None and step < previous:
            raise SpecdynError(
                f"step {step} comes before step {previous}, which is already recorded; "
                "to go back, open a new Recorder with resume=True"
            )
        keep = self._checkpoint_is_due(step, previous)
        if step == previous:
            numbers = self._writer.last_metrics() | numbers
            keep = keep or self._writer.last_row_has_weights()

        row = self._measure()
        self._writer.append(step, row, numbers, self._save if keep else None)
        self._count, self._unrecorded_metrics = step, None
        self._last_seen = Fingerprint(self._model, self._layers, row["frobenius_norm"])
        self._report_non_finite(step, row["frobenius_norm"])

    def close(self) -> None:
        """Record the step that `step()` last counted, keep the last weights, release the run."""
        self._close(interrupted=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
            return
        try:
            self._close(interrupted=True)
        except Exception as second:  # the error that stopped training is the one to show
            error.add_note(f"specdyn could not finish closing the run: {second}")

    def _close(self, interrupted: bool) -> None:
        if self._closed:
            return
        try:
            # After an exception, the weights may be partway into a step that was never counted.
            if self._unrecorded_metrics is not None and not interrupted:
                self.snapshot(self._count, self._unrecorded_metrics)
            self._keep_last_weights()
        finally:
            self._closed = True
            self._writer.close()

    def _keep_last_weights(self) -> None:
        if self._last_seen is None or self._keep_last is False:
            return
        if reason := checkpoints.saving_obstacle(self._model):
            warnings.warn(f"the last weights were not kept: {reason}", SpecdynWarning, stacklevel=4)
            return
        size = sum(tensor.nbytes for tensor in set(checkpoints.state_tensors(self._model).values()))
        if self._keep_last is None and size >= _KEEP_LAST_BYTES:
            return
        if self._last_seen.has_changed():
            self._writer.keep(None, self._save)
        elif not self._writer.last_row_has_weights():
            self._writer.keep(self._writer.last_step, self._save)

    def _checkpoint_is_due(self, step: int, previous: int | None) -> bool:
        if (period := self._checkpoint_every) is None:
            return False
        return step % period == 0 or (previous is not None and step // period > previous // period)

    def _measure(self) -> dict[str, np.ndarray]:
        layout = self._writer.store.layout
        spectra = decompose_all(self._layers, layout.top_k, self._values)
        biases = [layer.read_bias() for layer in self._layers]
        return layout.pack(spectra, [b if b is None else real_array("bias", b) for b in biases])

    def _report_non_finite(self, step: int, norms: np.ndarray) -> None:
        names = [self._layers[position].name for position in np.flatnonzero(np.isnan(norms))]
        if new := [name for name in names if name not in self._reported]:
            self._reported.update(new)
            message = f"NaN or infinity at step {step} in {listing(new)}; recorded as NaN"
            # A filter that turns warnings into errors must not stop training.
            with contextlib.suppress(SpecdynWarning):
                warnings.warn(message, SpecdynWarning, stacklevel=3)

    def _require_open(self) -> None:
        if self._closed:
            raise SpecdynError(f"the recorder of {self.path} is closed")


def _describe(layer: Layer) -> LayerInfo:
    dtype, has_bias = str(layer.dtype).removeprefix("torch."), layer.read_bias() is not None
    shapes = layer.shape, layer.weight_shape
    return LayerInfo(layer.name, layer.kind, *shapes, dtype, has_bias, layer.aliases)


def _items(metrics: Mapping[str, Any] | None) -> Iterable[tuple[str, Any]]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise SpecdynError(f"metrics must map names to numbers, not be {type(metrics).__name__}")
    return () if metrics is None else metrics.items()


def _detached(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    """The metrics, without the autograd graphs that holding them would keep alive."""
    return {k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in _items(metrics)}


def _numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    numbers = {}
    for name, value in _items(metrics):
        if not isinstance(name, str):
            raise SpecdynError(f"metric names must be text, not {name!r}")
        array = real_array(f"metric {name!r}", value)
        if array.size != 1:
            raise SpecdynError(f"metric {name!r} must be one number, not shaped {array.shape}")
        numbers[name] = float(array.item())
    return numbers
