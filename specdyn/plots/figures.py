"""Whole figures, each the plots that belong together."""

from functools import partial

import xarray as xr
from matplotlib.figure import Figure, SubFigure

from specdyn.plots.diagnostics import plot_density, plot_metric_map, plot_tail
from specdyn.plots.nullspace import (
    plot_accuracy_over_training,
    plot_layer_ranks,
    plot_occupancy,
    plot_partial_projection,
    plot_ranks,
)
from specdyn.plots.paths import plot_pca, plot_pca_shares
from specdyn.plots.spectra import plot_singular_values, plot_spectrum
from specdyn.plots.spheres import plot_baseline, plot_residual, plot_scan, plot_sphere
from specdyn.plots.sweeps import plot_james_stein


def spectrum_figure(layer: xr.Dataset, step: int | None = None) -> Figure:
    """The spectrum of `run[name]` at a step, and its singular values over training."""
    figure = Figure((9.5, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot_spectrum(layer, step, ax=left)
    plot_singular_values(layer, ax=right)
    return figure


def density_figure(layer: xr.Dataset, step: int | None = None) -> Figure:
    """A spectrum beside the Marchenko–Pastur law, and its tail beside the fitted power law."""
    figure = Figure((9.5, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot_density(layer, step, left)
    plot_tail(layer, step, right)
    return figure


def metric_figure(metrics: xr.Dataset, metric: str = "alpha") -> Figure:
    """`plot_metric_map`, as tall as its layers need."""
    layers = metrics.sizes.get("layer", 1)
    figure = Figure((6.4, max(2.4, 1.2 + 0.125 * min(layers, 60))), layout="constrained")
    plot_metric_map(metrics, metric, figure.subplots())
    return figure


def scan_figure(scan: xr.Dataset) -> Figure:
    figure = Figure((5.5, 3.8), layout="constrained")
    plot_scan(scan, figure.subplots())
    return figure


def sphere_figure(fit: xr.Dataset, baseline: xr.Dataset) -> Figure:
    """A path on its fitted S² or S¹, with its residual and the baseline's scores and RSS."""
    figure = Figure((9.5, 5), layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=(1.1, 1))
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    plot_sphere(fit, baseline, left.add_subplot(projection="3d" if fit.attrs["dim"] > 1 else None))
    scores, rss, residual = right.subplots(3)
    plot_baseline(baseline, "score", scores)
    plot_baseline(baseline, "rss", rss)
    plot_residual(fit, residual)
    right.align_ylabels()
    return figure


def bias_figure(pca: xr.Dataset) -> Figure:
    """A path in its first two components, and the components' shares."""
    figure = Figure((9.5, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(1.3, 1))
    plot_pca(pca, left)
    plot_pca_shares(pca, right)
    return figure


def james_stein_figure(sweep: xr.Dataset) -> Figure:
    """Top-1 and loss against q. Controls get a panel of their own, as they dwarf the rest."""
    has_controls = "control" in sweep.dims
    figure = Figure((12.5 if has_controls else 9.5, 3.8), layout="constrained")
    top1, loss, *rest = figure.subplots(1, 2 + has_controls)
    plot_james_stein(sweep, "top1", top1, controls=False)
    plot_james_stein(sweep, "loss", loss, controls=False)
    for ax in rest:
        plot_james_stein(sweep, "top1", ax)
    _share_legend(figure)
    return figure


def nullspace_figure(
    sweep: xr.Dataset,
    occupancy: xr.Dataset,
    selection: xr.Dataset,
    history: xr.Dataset | None = None,
) -> Figure:
    """A row of rank curves for each test domain of `selection`, then maps and occupancy.

    A sweep over `keep`, and a `history` of one projection, add their own panels.
    """
    choice, tests = selection.isel(domain=0), selection.domain.values.tolist()
    chosen = {name: choice[name].item() for name in ("method", "layer", "rank")}
    is_partial = "keep" in sweep.dims and sweep.sizes["keep"] > 1 and chosen["layer"]
    flat = (
        sweep.sel(keep=choice.keep.item() if is_partial else sweep.keep[0])
        if "keep" in sweep.dims
        else sweep
    )
    method = chosen["method"] or sweep.method.values[0]
    others = [partial(plot_layer_ranks, flat, domain, method) for domain in tests]
    others += [partial(plot_occupancy, occupancy, metric) for metric in ("occupancy", "auroc")]
    if is_partial:
        others.append(partial(plot_partial_projection, sweep, **chosen))
    if history is not None:
        others += [partial(plot_accuracy_over_training, history), partial(plot_occupancy, history)]

    layers = sweep.layer.values.tolist()
    rows = [(domain, layers[i : i + 5]) for domain in tests for i in range(0, len(layers), 5)]
    lower = -(-len(others) // 3)
    figure = Figure((12.5, 3.1 * len(rows) + 3.3 * lower), layout="constrained")
    grid = figure.add_gridspec(len(rows) + 1, height_ratios=[3.1] * len(rows) + [3.3 * lower])
    *parts, bottom = (figure.add_subfigure(grid[row]) for row in range(len(rows) + 1))
    for part, (domain, names) in zip(parts, rows, strict=True):
        for ax, name in zip(
            part.subplots(1, len(names), sharey=True, squeeze=False)[0], names, strict=True
        ):
            plot_ranks(flat, domain, name, ax).label_outer()
        _share_legend(part)
    panels = bottom.add_gridspec(lower, 3, wspace=0.06)
    for index, draw in enumerate(others):
        draw(ax=bottom.add_subplot(panels[index]))
    return figure


def _share_legend(figure: Figure | SubFigure) -> None:
    """One legend above the panels, clear of their curves."""
    entries = figure.axes[-1].get_legend_handles_labels()
    for ax in figure.axes:
        ax.legend().remove()
    figure.legend(*entries, loc="outside upper center", ncols=len(entries[0]), frameon=False)
