"""Snapshot a model's spectra while it trains."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn

from specdyn._checks import one_of, real_array, whole_number
from specdyn.errors import SpecdynError, listing
from specdyn.recording.layout import Layout
from specdyn.recording.measuring import Matrix
from specdyn.recording.ranks import meet
from specdyn.recording.snapshots import Request, Snapshots, Tip
from specdyn.spectra.decompose import Values
from specdyn.spectra.metrics import Observed
from specdyn.weights import sharding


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
        self._checkpoint_every, self._keep_last = checkpoint_every, keep_last
        self._matrix, self._closed = matrix, False
        self._unrecorded_metrics: dict[str, Any] | None = None
        self.last_snapshot: int | None = None  # the step of this recorder's newest

        sharded = isinstance(model, nn.Module) and sharding.is_sharded(model)
        self._ranks = meet(path, distributed, sharded)
        self._snapshots = Snapshots(model, self._ranks, sharded, background, on_snapshot)
        last_step = None
        if self._ranks.size:  # or else another rank has gone ahead alone
            options, keeps = Layout((), top_k, values, matrix), bool(checkpoint_every or keep_last)
            last_step = self._snapshots.open(self.path, layers, options, resume, keeps).step
        self.skipped, self.resumed = self._snapshots.skipped, last_step is not None
        self._start = self._count = (last_step or 0) if start_step is None else start_step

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
        self._snapshots.check()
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
        if self.last_snapshot is not None and tip.step is not None and step < tip.step:
            raise SpecdynError(
                f"step {step} comes before step {tip.step}, which is already recorded; "
                "to go back, open a new Recorder with resume=True"
            )
        # A run resumed from an earlier step can reach its old last step with other weights.
        is_repeat = step == tip.step and step in (self._start, self.last_snapshot)
        if is_repeat and self._matrix == "update":  # measuring again would erase it
            self._ranks.agree(partial(self.add_metrics, numbers))
            return
        keep = self._checkpoint_is_due(step, tip.step) or (step == tip.step and tip.has_weights)
        self._snapshots.take(Request(step, numbers, keep, is_repeat))
        self._count, self.last_snapshot, self._unrecorded_metrics = step, step, None

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Give the last snapshot metrics that came later. Those that it has stay as they are."""
        self._require_open()
        self._snapshots.add_metrics(_numbers(metrics))

    def flush(self) -> None:
        """Wait until every snapshot that was taken in the background is on disk."""
        self._snapshots.flush()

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
            if self._keep_last is not False:
                self._snapshots.keep_last(
                    self.last_snapshot, bool(self._keep_last), alone=interrupted
                )
            if not interrupted:  # so that every rank may read the run once this returns
                self._ranks.agree(self._snapshots.close_run)
        finally:
            self._closed = True
            self._snapshots.release()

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

    def _request(self, step: Any, metrics: Any) -> tuple[int, dict[str, float], Tip]:
        step = self._count if step is None else whole_number("step", step, 0)
        return step, _numbers(metrics), self._snapshots.tip()

    def _checkpoint_is_due(self, step: int, previous: int | None) -> bool:
        if (period := self._checkpoint_every) is None:
            return False
        return step % period == 0 or (previous is not None and step // period > previous // period)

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
