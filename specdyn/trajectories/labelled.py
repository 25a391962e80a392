"""Trajectories, sphere fits, baselines and PCA, as functions that take and return xarray."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import xarray as xr

from specdyn._checks import one_of, real_array, whole_number
from specdyn._threads import blas_threads
from specdyn.errors import SpecdynError, UndefinedFitError
from specdyn.spectra.result import relative_zero
from specdyn.trajectories import alignment, geometry, nulls, pca
from specdyn.trajectories.frechet import unit
from specdyn.trajectories.spheres import SphereFits, fit_spheres, spanned_dimensions

Kind = Literal["great", "small"]

MAX_WALKS = 1_000_000
MAX_STEPS = 10_000  # a walk of T steps in high dimension holds T² numbers

_STILL = 1e-7  # the rounding of a stored float32 vector
_NO_MOTION = "the path does not move"


def layer_trajectory(layer: xr.Dataset, mode: int, side: str, track: bool) -> xr.DataArray:
    """One mode of a layer's data over its steps; see `Run.trajectory`."""
    name, modes = layer.attrs["layer"], layer.sizes["mode"]
    if whole_number("mode", mode, 0) >= modes:
        raise UndefinedFitError(
            f"layer {name!r} has modes 0 to {modes - 1} stored, not mode {mode}"
        )
    values, inputs = layer.singular_values.values[:, :modes], layer.input_vectors.values
    zero = relative_zero(layer.attrs["dtype"] == "float64")
    ranks = alignment.follow_mode(inputs, values > zero * values[:, :1], mode, track)
    kept = np.flatnonzero(ranks >= 0)
    if not len(kept):
        cause = "it is always NaN or of value zero" if len(ranks) else "no snapshot is in range"
        raise UndefinedFitError(f"too few steps for mode {mode} of layer {name!r}: {cause}")
    picked, steps = (kept, ranks[kept]), layer.step.values[kept]
    signs = alignment.aligning_signs(inputs[picked].astype(np.float64))
    points = signs[:, None] * layer[f"{side}_vectors"].values[picked]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    overlap = np.append(np.nan, np.abs(np.vecdot(points[1:], points[:-1])))
    along = {"mode": ranks[kept], "singular_value": values[picked], "overlap": overlap}
    return xr.DataArray(
        points,
        dims=("step", side),
        coords={"step": steps} | {key: ("step", value) for key, value in along.items()},
        name=f"{side}_vector",
        attrs={
            "layer": name,
            "side": side,
            "switches": steps[1:][np.diff(ranks[kept]) != 0].tolist(),
            "jumps": steps[overlap < alignment.LEAST_OVERLAP].tolist(),
            "left_out": layer.step.values[ranks < 0].tolist(),
        },
    )


def fit_sphere(path: Any, dim: int = 2, kind: Kind = "great") -> xr.Dataset:
    """Fit a sphere S^dim to a path of directions, whatever their signs and lengths.

    A random walk scores high too, so read the score beside `random_walk_baseline`.

    Args:
        path: (step, p), from `Run.trajectory` or any array or tensor.
        kind: "great" spheres are centred at the origin; "small" ones may have any radius.

    Returns:
        `score` = 1 − `rss` / `variance`, NaN (see the `reason` attr) for a path that does not move;
        `radius`, `center` and `basis(axis, p)`; unit `coordinates(step, axis)`, so that a point
        projects to center + radius · coordinates @ basis; each point's `residual` distance from
        there; and the projections' `frechet_mean(p)`. Axis 0 points at that mean, and the others
        are the principal directions of the tangent space there.

    >>> t = np.linspace(0, 3, 20)
    >>> circle = np.column_stack([0.6 * np.cos(t), 0.6 * np.sin(t), 0.8 + 0 * t, 0 * t])
    >>> fit = fit_sphere(circle, dim=1, kind="small")
    >>> round(fit.radius.item(), 6), round(fit.score.item(), 6)
    (0.6, 1.0)
    """
    series = _directions(path, dim, kind)
    fits, span = _fit(series.points, dim, kind)
    frame = geometry.tangent_axes(fits.coordinates[0], fits.mean[0])
    basis, coordinates = (span @ fits.basis[0] @ frame).T, fits.coordinates[0] @ frame
    center, radius = span @ fits.center[0], fits.radius[0]
    residual = np.linalg.norm(series.points - center - radius * coordinates @ basis, axis=1)
    moves = _moves(series.points)
    return xr.Dataset(
        {
            "score": fits.score[0] if moves else np.nan,
            "rss": fits.rss[0],
            "variance": fits.variance[0],
            "radius": radius,
            "center": (series.axis, center),
            "basis": (("axis", series.axis), basis),
            "coordinates": (("step", "axis"), coordinates),
            "residual": ("step", residual),
            "frechet_mean": (series.axis, center + radius * basis[0]),
        },
        coords={"step": series.steps},
        attrs=series.attrs | {"dim": dim, "kind": kind} | ({} if moves else {"reason": _NO_MOTION}),
    )


def random_walk_baseline(
    path: Any,
    dim: int = 2,
    kind: Kind = "great",
    null: Literal["isotropic"] = "isotropic",
    walks: int = 1000,
    seed: int = 0,
    *,
    progress: Callable[[int], object] | None = None,
) -> xr.Dataset:
    """Fit the same sphere to random walks that repeat the path's step angles, jumps included.

    Beating the isotropic null shows only that the path's steps are correlated.

    Args:
        progress: called, from worker threads, with the number of walks just finished.

    Returns:
        `score(walk)` and `rss(walk)`; the path's `observed` score and `observed_rss`; the scores'
        `null_mean` and `null_std`; and `p_value` = (1 + #{score ≥ observed}) / (walks + 1). All
        are NaN (see the `reason` attr) for a path that does not move.
    """
    one_of("null", null, nulls.NULLS)
    walks, seed = whole_number("walks", walks, 1, MAX_WALKS), whole_number("seed", seed, 0)
    series = _directions(path, dim, kind)
    attrs = series.attrs | {"dim": dim, "kind": kind, "null": null, "seed": seed}
    if _moves(series.points):
        fits, _ = _fit(series.points, dim, kind)
        observed, observed_rss = fits.score[0], fits.rss[0]
        angles, ambient = alignment.step_angles(series.points), series.points.shape[1]
        scores, rss = nulls.null_fits(angles, ambient, dim, kind, null, walks, seed, progress)
        # Where every walk fits perfectly, rounding must not decide the comparison.
        p_value = (1 + np.sum(scores >= observed - 1e-9)) / (walks + 1)
    else:
        observed = observed_rss = p_value = np.nan
        scores, rss = np.full((2, walks), np.nan)
        attrs["reason"] = _NO_MOTION
    summary = {"observed": observed, "observed_rss": observed_rss, "p_value": p_value}
    summary |= {"null_mean": scores.mean(), "null_std": scores.std()}
    return xr.Dataset({"score": ("walk", scores), "rss": ("walk", rss), **summary}, attrs=attrs)


def trajectory_pca(path: Any) -> xr.Dataset:
    """Centred PCA of a vector over training, such as `run["fc1"].bias`.

    Steps that are not finite are left out, and listed in the `left_out` attr.

    Returns:
        `explained_variance_ratio(component)`, NaN (see the `reason` attr) for a path that does
        not move; `random_walk_ratio(component)`, the same for an even random walk of as many
        points in high dimension; `explained_variance(component)`, `coordinates(step, component)`,
        `components(component, p)` and `mean(p)`.

    >>> line = np.outer(np.arange(5), [1.0, 2.0])
    >>> trajectory_pca(line).explained_variance_ratio.values.round(6)
    array([1., 0.])
    """
    series = _Series.of(path)
    finite = np.isfinite(series.points).all(axis=1)
    if len(finite) and not finite.any():
        raise UndefinedFitError(
            f"{series.label} has no finite step; a layer without a bias gives NaN"
        )
    points = series.points[finite]
    _require_steps(f"PCA of {series.label}", len(points), 3)
    coordinates, components, variances = pca.principal_components(points)
    attrs = series.attrs | {"left_out": series.steps[~finite].tolist()}
    if (points != points[0]).any():
        ratios = variances / variances.sum()
    else:
        ratios, attrs["reason"] = np.full_like(variances, np.nan), _NO_MOTION
    return xr.Dataset(
        {
            "explained_variance_ratio": ("component", ratios),
            "random_walk_ratio": ("component", pca.random_walk_shares(len(points))[: len(ratios)]),
            "explained_variance": ("component", variances),
            "coordinates": (("step", "component"), coordinates),
            "components": (("component", series.axis), components),
            "mean": (series.axis, points.mean(axis=0)),
        },
        coords={"step": series.steps[finite], "component": np.arange(len(ratios))},
        attrs=attrs,
    )


@dataclass
class _Series:
    """A (step, p) argument as float64, with its labels."""

    points: np.ndarray
    steps: np.ndarray
    axis: str = "feature"
    attrs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, path: Any) -> "_Series":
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


def _directions(path: Any, dim: int, kind: str) -> _Series:
    """The path as aligned unit vectors, once it is seen to allow the fit."""
    one_of("kind", kind, ("great", "small"))
    needed = spanned_dimensions(whole_number("dim", dim, 1), kind)
    series = _Series.of(path)
    steps, ambient = series.points.shape
    task = f"a {kind} S^{dim} fitted to {series.label}"
    _require_steps(task, steps, needed + 1)
    if steps > MAX_STEPS:
        raise SpecdynError(f"{task} takes at most {MAX_STEPS:,} steps, not {steps:,}; thin them")
    if ambient < needed:
        raise UndefinedFitError(f"{task} needs vectors of at least {needed} entries, not {ambient}")
    peaks = np.abs(series.points).max(axis=1, keepdims=True)
    if len(bad := np.flatnonzero(~np.isfinite(peaks) | (peaks == 0))):
        raise SpecdynError(f"{series.label} is zero or not finite at step {series.steps[bad[0]]}")
    points = unit(series.points / peaks)
    series.points = alignment.aligning_signs(points)[:, None] * points
    return series


def _require_steps(task: str, steps: int, least: int) -> None:
    if steps < least:
        raise UndefinedFitError(f"too few steps: {task} needs at least {least}, and it has {steps}")


def _moves(points: np.ndarray) -> bool:
    return bool(np.linalg.norm(points - points[0], axis=1).max() > _STILL)


def _fit(points: np.ndarray, dim: int, kind: str) -> tuple[SphereFits, np.ndarray]:
    """The fit within the span of the points, and that span's basis in columns."""
    with blas_threads(1):  # its idle threads would spin beside the walks that follow
        span, triangle = np.linalg.qr(points.T)
        return fit_spheres(np.ascontiguousarray(triangle.T)[None], dim, kind), span
