"""Snapshot a model's spectra while it trains."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from specdyn._checks import one_of, real_array, whole_number
from specdyn.errors import SpecdynError, SpecdynWarning, listing
from specdyn.recording.background import Background
from specdyn.recording.layout import Layout
from specdyn.recording.measuring import Matrix, Measured, Measurer, describe, with_adapters_only
from specdyn.recording.ranks import Ranks, meet
from specdyn.recording.writer import SaveWeights, StoreWriter
from specdyn.spectra.decompose import Values
from specdyn.spectra.metrics import Observed
from specdyn.weights import checkpoints, sharding
from specdyn.weights.discovery import find_layers
from specdyn.weights.fingerprint import Fingerprint
from specdyn.weights.layer import Layer

_KEEP_LAST_BYTES = 10**9


class _Tip(NamedTuple):
    """The run's last snapshot."""

    step: int | None
    has_weights: bool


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
        matrix: record each layer's "weight", its "update" since the last snapshot, or only its
            "lora" delta.
        background: copy the matrices and return, while a thread decomposes and writes them. A
            snapshot is then safe after `flush()`, and its error is raised by a later call.
        distributed: under torch.distributed, ranks that make a recorder for one path share out the
            layers. By default it waits 10 s for the others, and records alone if they do not come.
            True insists on all of them, and False does not wait.
        on_snapshot: called by the writing rank with each committed step and its layers' spectra.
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
        matrix: Matrix = "weight",
        background: bool = False,
        distributed: bool | None = None,
        on_snapshot: Callable[[int, dict[str, Observed]], object] | None = None,
    ) -> None:
        top_k = whole_number("top_k", top_k, 1)
        one_of("values", values, ("all", "top"))
        one_of("matrix", matrix, ("weight", "update", "lora"))
        self._every = whole_number("every", every, 1)
        if checkpoint_every is not None:
            checkpoint_every = whole_number("checkpoint_every", checkpoint_every, 1)
        if start_step is not None:
            start_step = whole_number("start_step", start_step, 0)
        self.path = Path(path).expanduser().absolute()
        self.skipped: dict[str, str] = {}
        self._model, self._matrix, self._on_snapshot = model, matrix, on_snapshot
        self._checkpoint_every, self._keep_last = checkpoint_every, keep_last
        self._sharded = isinstance(model, nn.Module) and sharding.is_sharded(model)
        self.last_snapshot: int | None = None  # the step of this recorder's newest
        self.resumed = False  # whether the run already had a snapshot
        self._count, self._closed = start_step or 0, False
        self._unrecorded_metrics: dict[str, Any] | None = None
        self._last_seen: Fingerprint | None = None
        self._queued: _Tip | None = None
        self._reported: set[str] = set()
        self._writer: StoreWriter | None = None
        self._background = Background() if background else None

        self._ranks = meet(path, distributed, self._sharded)
        if not self._ranks.size:
            return  # another rank has gone ahead alone
        try:
            if background and self._ranks.size > 1:
                raise SpecdynError("background=True is for one process, not for several ranks")
            found = self._open(layers, Layout((), top_k, values, matrix), resume)
            setup = partial(self._prepare, found, top_k, values)
            last_step = self._ranks.agree(setup)[0].step
        except BaseException:
            self._release()
            raise
        self.resumed = last_step is not None
        if start_step is None:
            self._count = last_step or 0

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
        if self._background:
            self._background.check()
        periods = (self._every, self._checkpoint_every or self._every)
        if all(self._count % period for period in periods):
            self._unrecorded_metrics = _detached(metrics)
            return False
        self.snapshot(self._count, metrics)
        return True

    def snapshot(self, step: int | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Record the model now. Ranks that record together must all call this.

        Args:
            step: by default `current_step`. Repeating the last step replaces its snapshot and adds
                to its metrics. Only the first snapshot of a resumed run may go further back.
            metrics: numbers by name. The names may differ between snapshots.
        """
        self._require_open()
        if not self._ranks.size:
            return
        requests = self._ranks.agree(partial(self._request, step, metrics))
        (step, numbers, tip), *others = requests
        if any(other[0] != step for other in others):
            raise SpecdynError(
                f"the ranks are at different steps: {listing([r[0] for r in requests])}"
            )
        if self._last_seen is not None and tip.step is not None and step < tip.step:
            raise SpecdynError(
                f"step {step} comes before step {tip.step}, which is already recorded; "
                "to go back, open a new Recorder with resume=True"
            )
        if step == tip.step and self._matrix == "update":  # measuring again would erase it
            self._ranks.agree(partial(self.add_metrics, numbers))
            return
        keep = self._checkpoint_is_due(step, tip.step) or (step == tip.step and tip.has_weights)
        measured = self._record(step, numbers, keep)
        self._count, self.last_snapshot, self._unrecorded_metrics = step, step, None
        if (
            len(measured) == len(self._measurer.sources)
            and not self._sharded
            and self._matrix != "update"
        ):
            norms = [measured[position][0].frobenius_norm for position in sorted(measured)]
            self._last_seen = Fingerprint(self._model, self._measurer.sources, norms)
        else:
            self._last_seen = Fingerprint(self._model)

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Give the last snapshot metrics that came later. Those that it has stay as they are."""
        self._require_open()
        numbers = _numbers(metrics)
        if self._writer and self._tip().step is None:
            raise SpecdynError("there is no snapshot yet to add metrics to")
        if self._writer and numbers:
            job = partial(self._writer.add_metrics, numbers)
            if self._background:
                self._queued = self._tip()  # the writer is about to be the other thread's
                self._background.submit(job)
            else:
                job()

    def flush(self) -> None:
        """Wait until every snapshot that was taken in the background is on disk."""
        if self._background:
            self._background.wait()

    def close(self, interrupted: bool = False) -> None:
        """Record the step that `step()` last counted, keep the last weights, release the run.

        If `interrupted`, that step is not recorded, as the weights may be partway into the next,
        and no other rank is waited for.
        """
        if self._closed:
            return
        try:
            if self._unrecorded_metrics is not None and not interrupted:
                self.snapshot(self._count, self._unrecorded_metrics)
            self.flush()
            self._keep_last_weights(interrupted)
            if not interrupted:  # so that every rank may read the run once this returns
                self._ranks.agree(self._close_writer)
        finally:
            self._closed = True
            self._release()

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
            self.close(interrupted=True)
        except Exception as second:  # the error that stopped training is the one to show
            error.add_note(f"specdyn could not finish closing the run: {second}")

    def _open(self, patterns: Any, options: Layout, resume: bool) -> list[Layer]:
        """Find the layers, and create or resume the run."""
        found: list[Layer] = []

        def survey() -> tuple[Layout, list[float]]:
            with sharding.outlined(self._model) if self._sharded else contextlib.nullcontext():
                layers, self.skipped = find_layers(self._model, patterns)
                if self._matrix == "lora":
                    layers = with_adapters_only(layers, self.skipped)
                is_kept = self._checkpoint_every or self._keep_last
                if is_kept and (reason := checkpoints.saving_obstacle(self._model)):
                    raise SpecdynError(f"this model's weights cannot be kept: {reason}")
                found.extend(layers)
                infos = tuple(describe(layer, self._matrix) for layer in layers)
                rows = [layer.read()[0] for layer in layers if self._ranks.size > 1]
                return replace(options, layers=infos), [
                    row.float().abs().sum().item() for row in rows
                ]

        def start() -> list[str]:
            if self._ranks.rank:
                return []
            self._writer = StoreWriter(self.path, layout, self.skipped, resume)
            return [info.name for info in self._writer.store.layout.layers]

        (layout, sums), *others = self._ranks.agree(survey)
        for other, other_sums in others:
            if other != layout or not np.allclose(sums, other_sums, 1e-3, 0, equal_nan=True):
                raise SpecdynError(
                    "the ranks hold different layers or weights, or gave different options; of "
                    "parallel models, only DDP (once wrapped) and DTensor ones can be recorded"
                )
        by_name = {layer.name: layer for layer in found}
        return [by_name[name] for name in self._ranks.agree(start)[0]]  # a run keeps its own order

    def _prepare(self, layers: list[Layer], top_k: int, values: Values) -> _Tip:
        self._measurer = Measurer(layers, top_k, values, self._matrix, self._ranks, self._sharded)
        return self._tip()

    def _request(self, step: Any, metrics: Any) -> tuple[int, dict[str, float], _Tip]:
        step = self._count if step is None else whole_number("step", step, 0)
        return step, _numbers(metrics), self._tip()

    def _tip(self) -> _Tip:
        if self._queued or not self._writer:
            return self._queued or _Tip(None, False)
        return _Tip(self._writer.last_step, self._writer.last_row_has_weights())

    def _record(self, step: int, metrics: dict[str, float], keep: bool) -> Measured:
        """Take and write one snapshot. Returns what this rank has measured of it so far."""
        if self._background:
            self._background.make_room()
            copies, save = self._measurer.copies(), self._saver() if keep else None
            self._background.submit(
                lambda: self._write(step, self._measurer.decompose(copies), metrics, save)
            )
            self._queued = _Tip(step, keep)
            return {}
        own: Measured = {}
        self._ranks.agree(lambda: own.update(self._measurer.measure()))
        measured = {
            position: x for part in self._ranks.collect(own) for position, x in part.items()
        }
        self._ranks.agree(
            lambda: self._write(step, measured, metrics, self._saver() if keep else None)
        )
        return own

    def _saver(self) -> SaveWeights:
        """What writes the weights as of now. Under sharding, every rank must ask for it."""
        state, is_copied = {}, self._sharded or self._background
        for key, tensor in checkpoints.state_tensors(self._model).items():
            tensor = sharding.whole(tensor)
            if self._writer:
                state[key] = tensor.to("cpu", copy=True) if is_copied else tensor
        return partial(checkpoints.save_state, state)

    def _write(
        self, step: int, measured: Measured, metrics: dict[str, float], save: SaveWeights | None
    ) -> None:
        if not self._writer:
            return
        layout = self._writer.store.layout
        spectra, biases = zip(*(measured[position] for position in sorted(measured)), strict=True)
        self._writer.append(step, layout.pack(spectra, biases), metrics, save)
        pairs = list(zip(layout.layers, spectra, strict=True))
        broken = [info.name for info, spectrum in pairs if math.isnan(spectrum.frobenius_norm)]
        if new := [name for name in broken if name not in self._reported]:
            self._reported.update(new)
            message = f"NaN or infinity at step {step} in {listing(new)}; recorded as NaN"
            # A filter that turns warnings into errors must not stop training.
            with contextlib.suppress(SpecdynWarning):
                warnings.warn(message, SpecdynWarning, stacklevel=1)
        if self._on_snapshot:
            self._on_snapshot(step, {info.name: Observed.of(s, info.dtype) for info, s in pairs})

    def _keep_last_weights(self, interrupted: bool) -> None:
        if self._last_seen is None or self._keep_last is False or (interrupted and self._sharded):
            return
        with sharding.outlined(self._model):
            reason = checkpoints.saving_obstacle(self._model)
        if reason:
            warnings.warn(f"the last weights were not kept: {reason}", SpecdynWarning, stacklevel=4)
            return
        tensors = set(checkpoints.state_tensors(self._model).values())
        if (
            self._keep_last is None
            and sum(t.numel() * t.itemsize for t in tensors) >= _KEEP_LAST_BYTES
        ):
            return
        self._queued, seen = None, self._last_seen
        agree = (Ranks() if interrupted else self._ranks).agree
        changes, tips = zip(*agree(lambda: (seen.has_changed(), self._tip())), strict=True)

        def keep() -> None:
            save = self._saver()
            if self._writer:
                self._writer.keep(None if any(changes) else tips[0].step, save)

        if any(changes) or not tips[0].has_weights:
            agree(keep)

    def _checkpoint_is_due(self, step: int, previous: int | None) -> bool:
        if (period := self._checkpoint_every) is None:
            return False
        return step % period == 0 or (previous is not None and step // period > previous // period)

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _release(self) -> None:
        self._ranks.leave()
        if self._background:
            self._background.close()
        self._close_writer()

    def _require_open(self) -> None:
        if self._closed:
            raise SpecdynError(f"the recorder of {self.path} is closed")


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
