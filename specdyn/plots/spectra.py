"""Plots of singular values."""

from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from specdyn._checks import index_of_step, whole_number
from specdyn.errors import SpecdynError
from specdyn.plots.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    add_top_legend,
    axes_or_new,
    set_title,
)
from specdyn.spectra.result import Spectrum


def plot_spectrum(
    layer: xr.Dataset | Spectrum, step: int | None = None, ax: Axes | None = None
) -> Axes:
    """Singular values by rank, of `specdyn.spectrum(weight)` or of `run[name]`.

    A recorded layer is shown at `step`, by default the last, over its first step in grey.
    """
    if isinstance(layer, Spectrum):
        name, curves = None, {"": layer.singular_values}
    else:
        values = _values(layer)
        steps = values.step.values.tolist()
        step = steps[-1] if step is None else steps[index_of_step(steps, step)]
        name = layer.attrs.get("layer")
        curves = {f"step {shown}": values.sel(step=shown).values for shown in (steps[0], step)}
    ax = axes_or_new(ax)
    for (label, curve), colour in zip(curves.items(), (GREY, BLUE)[-len(curves) :], strict=True):
        label += "" if np.isfinite(curve).any() else " (not finite)"
        ranks = np.arange(len(curve))
        ax.plot(ranks, curve, "o-", color=colour, label=label, lw=1.2, ms=3.5, markevery=slice(16))
    ax.set(xlabel="rank", ylabel="singular value", ylim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if not isinstance(layer, Spectrum):
        ax.legend(frameon=False)
    set_title(ax, name, "spectrum")
    return ax


def plot_singular_values(layer: xr.Dataset, top: int = 4, ax: Axes | None = None) -> Axes:
    """The `top` singular values of `run[name]` over training, and the range of the rest."""
    top, values = whole_number("top", top, 1), _values(layer)
    steps, leading, rest = values.step.values, values.values[:, :top], values.values[:, top:]
    ax = axes_or_new(ax)
    style: dict[str, Any] = {"marker": "o", "ms": 3} if len(steps) < 30 else {}
    for rank, (curve, colour) in enumerate(zip(leading.T, cycle((BLUE, ORANGE, GREEN, PINK)))):
        ax.plot(steps, curve, color=colour, lw=1.4, label=f"rank {rank}", **style)
    if rest.size:
        band: dict[str, Any] = {
            "color": GREY,
            "alpha": 0.45,
            "lw": 0,
            "label": f"other {rest.shape[1]}",
        }
        ax.fill_between(steps, rest[:, -1], rest[:, 0], **band)
        ax.plot(steps, np.median(rest, axis=1), color="0.4", lw=0.9, ls="--", label="median")
    ax.set(xlabel="step", ylabel="singular value", ylim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.set_ylim(0, 1.3 * ax.get_ylim()[1])
    add_top_legend(ax, columns=3)
    set_title(ax, layer.attrs.get("layer"), "singular values over training")
    return ax


def _values(layer: xr.Dataset) -> xr.DataArray:
    values = layer.singular_values
    values = values if "step" in values.dims else values.expand_dims("step")
    if not len(values):
        raise SpecdynError("the run has no snapshots yet")
    return values
