"""Whole figures, each the plots that belong together."""

import xarray as xr
from matplotlib.figure import Figure

from specdyn.plots.paths import plot_pca, plot_pca_shares
from specdyn.plots.spectra import plot_singular_values, plot_spectrum
from specdyn.plots.spheres import plot_baseline, plot_residual, plot_sphere
from specdyn.plots.sweeps import plot_james_stein


def spectrum_figure(layer: xr.Dataset, step: int | None = None) -> Figure:
    """The spectrum of `run[name]` at a step, and its singular values over training."""
    figure = Figure((9.5, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot_spectrum(layer, step, ax=left)
    plot_singular_values(layer, ax=right)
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
    entries = figure.axes[-1].get_legend_handles_labels()
    for ax in figure.axes:
        ax.legend().remove()
    figure.legend(*entries, loc="outside lower center", ncols=4, frameon=False)
    return figure
