"""Tables over the layers of a run."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import xarray as xr

from specdyn.errors import SpecdynError, UndefinedFitError
from specdyn.recording.run import Run
from specdyn.trajectories.labelled import Kind, random_walk_baseline, trajectory_pca

Layers = str | Iterable[str] | None
Row = dict[str, Any]


def layer_table(run: Run, layers: Layers = None, step: int | None = None) -> xr.Dataset:
    """Each layer's `kind`, `outputs`, `inputs`, `dtype`, `spectral_norm` and `frobenius_norm`.

    The norms are those at `step`, by default the last; NaN in a run with no snapshot yet.
    """
    step = run.steps[-1] if step is None and run.steps else step

    def row(name: str) -> Row:
        layer = run.read(name, ("singular_values", "frobenius_norm"), step)
        outputs, inputs = layer.attrs["shape"]
        norms = {
            "spectral_norm": layer.singular_values[:, 0],
            "frobenius_norm": layer.frobenius_norm,
        }
        return {
            "kind": layer.attrs["kind"],
            "outputs": outputs,
            "inputs": inputs,
            "dtype": layer.attrs["dtype"],
            **{label: norm.item() if run.steps else np.nan for label, norm in norms.items()},
        }

    table = _table({name: row(name) for name in run.select(layers)})
    return table if step is None else table.assign_attrs(step=step)


def sphere_table(
    run: Run,
    layers: Layers = None,
    dim: int = 2,
    kind: Kind = "great",
    *,
    mode: int = 0,
    side: Literal["input", "output"] = "input",
    track: bool = True,
    start: int | None = None,
    stop: int | None = None,
    walks: int = 1000,
    seed: int = 0,
    progress: Callable[[int], object] | None = None,
) -> xr.Dataset:
    """Each layer's sphere score beside its isotropic baseline.

    The arguments are those of `Run.trajectory` and `random_walk_baseline`.

    Returns:
        By layer: `score`, `rss`, `null_mean`, `null_std` and `p_value`, which is not adjusted for
        the number of layers; the path's counts of `steps`, `switches`, `jumps` and steps
        `left_out`, and the `last_mode` it followed; and the `reason` for a row of NaN.
    """

    def row(name: str) -> Row:
        path = run.trajectory(name, mode, side, track, start=start, stop=stop)
        baseline = random_walk_baseline(path, dim, kind, walks=walks, seed=seed, progress=progress)
        return {
            "score": baseline.observed.item(),
            "rss": baseline.observed_rss.item(),
            **{field: baseline[field].item() for field in ("null_mean", "null_std", "p_value")},
            "steps": len(path),
            **{event: len(path.attrs[event]) for event in ("switches", "jumps", "left_out")},
            "last_mode": path["mode"].values[-1],
            "reason": baseline.attrs.get("reason", ""),
        }

    settings = {"dim": dim, "kind": kind, "mode": mode, "side": side, "walks": walks, "seed": seed}
    return _defined_rows(row, run.select(layers)).assign_attrs(settings, null="isotropic")


def bias_table(
    run: Run, layers: Layers = None, *, start: int | None = None, stop: int | None = None
) -> xr.Dataset:
    """PCA of each layer's bias over the steps from `start` to `stop`.

    Returns:
        By layer: the `first` and `second` components' shares of the variance; `walk_first`, the
        first share of an even random walk; the counts of `steps` and of steps `left_out`; and the
        `reason` for a row of NaN. By default, only layers that have a bias are listed.
    """

    def row(name: str) -> Row:
        if not run.describe(name).has_bias:
            raise UndefinedFitError(f"layer {name!r} has no bias")
        pca = trajectory_pca(run.read(name, ("bias",)).bias.sel(step=slice(start, stop)))
        first, second = np.append(pca.explained_variance_ratio, np.nan)[:2]
        return {
            "first": first,
            "second": second,
            "walk_first": pca.random_walk_ratio.values[0],
            "steps": pca.sizes["step"],
            "left_out": len(pca.attrs["left_out"]),
            "reason": pca.attrs.get("reason", ""),
        }

    names = run.select(layers)
    if layers is None and not (names := [n for n in names if run.describe(n).has_bias]):
        raise SpecdynError("no layer of this run has a bias")
    return _defined_rows(row, names)


def _defined_rows(row: Callable[[str], Row], names: list[str]) -> xr.Dataset:
    """A layer that allows no fit gets NaN and the reason. It is an error only if none does."""
    rows: dict[str, Row] = {}
    errors = []
    for name in names:
        try:
            rows[name] = row(name)
        except UndefinedFitError as error:
            errors.append(error)
            rows[name] = {"reason": str(error)}
    if len(errors) == len(names):
        raise errors[0]
    return _table(rows)


def _table(rows: dict[str, Row]) -> xr.Dataset:
    fields = max(rows.values(), key=len)
    columns = {f: ("layer", [row.get(f, np.nan) for row in rows.values()]) for f in fields}
    return xr.Dataset(columns, {"layer": list(rows)})
