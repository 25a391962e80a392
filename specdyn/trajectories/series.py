"""A user's path as checked float64 points with their labels."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import xarray as xr

from specdyn._checks import one_of, real_array, whole_number
from specdyn._threads import blas_threads
from specdyn.errors import SpecdynError, UndefinedFitError
from specdyn.trajectories import alignment
from specdyn.trajectories.frechet import unit
from specdyn.trajectories.spheres import SphereFits, fit_spheres, spanned_dimensions

Kind = Literal["great", "small"]

MAX_STEPS = 10_000  # a walk of T steps in high dimension holds T² numbers
NO_MOTION = "the path does not move"

_STILL = 1e-7  # the rounding of a stored float32 vector


@dataclass
class Series:
    """A (step, p) argument as float64, with its labels."""

    points: np.ndarray
    steps: np.ndarray
    axis: str = "feature"
    attrs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, path: Any) -> "Series":
        labelled = isinstance(path, xr.DataArray)
        if labelled and "step" in path.dims:
            path = path.transpose("step", ...)
        points = real_array("path", path)
        if points.ndim != 2 or not points.shape[1]:
            raise SpecdynError(f"path must be shaped (step, p), not {points.shape}")
        if not labelled:
            return cls(points.astype(np.float64), np.arange(len(points)))
        attrs = {key: path.attrs[key] for key in ("layer", "side") if key in path.attrs}
        return cls(points.astype(np.float64), path[path.dims[0]].values, path.dims[1], attrs)

    @property
    def label(self) -> str:
        return f"the path of {self.attrs['layer']!r}" if "layer" in self.attrs else "the path"

    def finite(self, task: str, least: int) -> "Series":
        """Without the steps that are not finite, which the `left_out` attr lists."""
        kept = np.isfinite(self.points).all(axis=1)
        if len(kept) and not kept.any():
            raise UndefinedFitError(
                f"{self.label} has no finite step; a layer without a bias gives NaN"
            )
        require_steps(f"{task} of {self.label}", kept.sum(), least)
        attrs = self.attrs | {"left_out": self.steps[~kept].tolist()}
        return Series(self.points[kept], self.steps[kept], self.axis, attrs)

    def limited(self, task: str) -> "Series":
        if (steps := len(self.points)) > MAX_STEPS:
            raise SpecdynError(
                f"{task} takes at most {MAX_STEPS:,} steps, not {steps:,}; thin them"
            )
        return self


def directions(path: Any, dim: int, kind: str) -> Series:
    """The path as aligned unit vectors, once it is seen to allow the fit."""
    one_of("kind", kind, ("great", "small"))
    needed = spanned_dimensions(whole_number("dim", dim, 1), kind)
    series = Series.of(path)
    steps, ambient = series.points.shape
    task = f"a {kind} S^{dim} fitted to {series.label}"
    require_steps(task, steps, needed + 1)
    series.limited(task)
    if ambient < needed:
        raise UndefinedFitError(f"{task} needs vectors of at least {needed} entries, not {ambient}")
    peaks = np.abs(series.points).max(axis=1, keepdims=True)
    if len(bad := np.flatnonzero(~np.isfinite(peaks) | (peaks == 0))):
        raise SpecdynError(f"{series.label} is zero or not finite at step {series.steps[bad[0]]}")
    points = unit(series.points / peaks)
    series.points = alignment.aligning_signs(points)[:, None] * points
    return series


def require_steps(task: str, steps: int, least: int) -> None:
    if steps < least:
        raise UndefinedFitError(f"too few steps: {task} needs at least {least}, and it has {steps}")


def is_moving(points: np.ndarray) -> bool:
    return bool(np.linalg.norm(points - points[0], axis=1).max() > _STILL)


def fit_in_span(points: np.ndarray, dim: int, kind: str) -> tuple[SphereFits, np.ndarray]:
    """The fit within the span of the points, and that span's basis in columns."""
    with blas_threads(1):  # its idle threads would spin beside the walks that follow
        span, triangle = np.linalg.qr(points.T)
        return fit_spheres(np.ascontiguousarray(triangle.T)[None], dim, kind), span
