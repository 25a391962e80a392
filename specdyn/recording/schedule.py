"""What the trainers' callbacks share: when to take a snapshot, and what to log."""

import inspect
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, Literal

import torch
from torch import nn

from specdyn._checks import one_of, whole_number
from specdyn.errors import SpecdynError
from specdyn.recording.recorder import Recorder
from specdyn.spectra.metrics import METRICS, Observed, measure

Every = int | Literal["epoch", "log"]
Metrics = Callable[[], Mapping[str, Any]]  # asked for only at a snapshot

_PER_DECADE = 10
_OWN_OPTIONS = ("model", "start_step", "on_snapshot")


class ScheduledRecording:
    """A `Recorder` that follows a trainer's steps, from the weights it begins with to its last.

    Args:
        path: the run's folder. When the trainer resumes, so does the run.
        every: a number of optimiser steps, "epoch", or "log" for ten snapshots a decade.
        log: names of spectral metrics to send to the trainer's logger at each snapshot, as
            `specdyn/<metric>/<layer>`.
        options: those of `Recorder`, such as `layers`, `values` or `checkpoint_every`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        every: Every = "epoch",
        log: str | Iterable[str] = (),
        **options: Any,
    ) -> None:
        if isinstance(every, str):
            one_of("every", every, ("epoch", "log"))
        else:
            whole_number("every", every, 1)
        self._logged = [log] if isinstance(log, str) else list(log)
        for name in self._logged:
            one_of("log", name, METRICS)
        for name in options:
            if name in _OWN_OPTIONS or name not in inspect.signature(Recorder).parameters:
                raise SpecdynError(f"the callback has no option {name!r}")
        self.path, self._every, self._options = path, every, options
        self._recorder: Recorder | None = None
        self._seen = self._taken = 0
        self._unlogged: deque[tuple[int, dict[str, float]]] = deque()

    def _begin(self, model: nn.Module, step: int, processes: int) -> None:
        self._end(interrupted=True)
        options: dict[str, Any] = {
            "distributed": processes > 1,
            **self._options,
            "start_step": step,
        }
        options["resume"] = step > 0 or options.get("resume", False)
        options["on_snapshot"] = self._note if self._logged else None
        self._recorder = Recorder(model, self.path, **options)
        self._seen = self._taken = step
        # A resumed run goes on as if it had never stopped.
        if step == 0 or not self._recorder.resumed:
            self._recorder.snapshot(step)

    def _after_step(self, step: int, metrics: Metrics) -> None:
        """Under accumulation a step repeats, and with several optimisers it jumps."""
        before, self._seen = self._seen, step
        periods = self._every, self._options.get("checkpoint_every")
        if any(_stretch(step, every) > _stretch(before, every) for every in periods):
            self._take(step, metrics)

    def _after_epoch(self, step: int, metrics: Metrics, is_last: bool = False) -> None:
        if self._every == "epoch" or is_last:
            self._take(step, metrics)

    def _add_metrics(self, step: int, metrics: Metrics) -> None:
        if self._recorder and step == self._taken == self._recorder.last_snapshot:
            self._recorder.add_metrics(_scalars(metrics()))

    def _end(self, interrupted: bool = False) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.close(interrupted)

    def _to_log(self) -> Iterator[tuple[int, dict[str, float]]]:
        while self._unlogged:
            yield self._unlogged.popleft()

    def _take(self, step: int, metrics: Metrics) -> None:
        if self._recorder and step > self._taken:
            self._recorder.snapshot(step, _scalars(metrics()))
            self._taken = step
        else:
            self._add_metrics(step, metrics)

    def _note(self, step: int, layers: dict[str, Observed]) -> None:
        """This may be the background thread, so the trainer's next hook does the logging."""
        rows = {name: dict(zip(METRICS, measure(x)[0], strict=True)) for name, x in layers.items()}
        values = {
            f"specdyn/{m}/{name}": float(rows[name][m]) for m in self._logged for name in rows
        }
        self._unlogged.append((step, {k: x for k, x in values.items() if math.isfinite(x)}))


def _stretch(step: int, every: Every | None) -> int:
    """A count that rises at each step that is due."""
    if every == "log":
        return math.floor(_PER_DECADE * math.log10(step) + 1e-9) if step else -1
    return 0 if every is None or every == "epoch" else step // every


def _scalars(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's logs may hold anything."""

    def is_scalar(value: Any) -> bool:
        return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, Real)

    return {str(name): value for name, value in metrics.items() if is_scalar(value)}
