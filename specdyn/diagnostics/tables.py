"""Spectral metrics by layer and step."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import xarray as xr

from specdyn._checks import one_of, whole_number
from specdyn.errors import SpecdynError
from specdyn.recording.run import Run
from specdyn.spectra.metrics import METRICS, Observed, measure

if TYPE_CHECKING:
    from torch import nn

_STEPS_AT_ONCE = 256  # bounds the vectors held in memory


def spectral_metrics(
    source: "Run | nn.Module",
    layers: str | Iterable[str] | None = None,
    *,
    convolutions: Literal["flatten", "slices"] = "flatten",
    traps: bool = False,
    seed: int = 0,
    progress: Callable[[int], object] | None = None,
) -> xr.Dataset:
    """Norms, ranks, spikes and power-law fits of every layer; see docs/spectra.md.

    Args:
        source: a run, or a model, which gives the one step 0.
        convolutions: "flatten" to (out, in·kernel), or pool the kernel's out×in "slices" and halve
            λ, as WeightWatcher does. Pooling needs a model.
        traps: also count the spikes that survive shuffling the entries, with this `seed`. In a
            run, that is possible only at steps whose weights were kept.
        progress: called with the number of spectra just measured.

    Returns:
        Each metric by (layer, step), and the `reason` for any NaN. The `skipped` attr lists the
        matrices that could not be read.
    """
    one_of("convolutions", convolutions, ("flatten", "slices"))
    seed = whole_number("seed", seed, 0)
    if traps or not isinstance(source, Run):
        from specdyn.diagnostics import weights  # a run's spectra need no torch
    spectra: Iterable[Iterable[Observed]]
    if isinstance(source, Run):
        if convolutions == "slices":
            raise SpecdynError("a run holds flattened kernels; for slices, load its weights first")
        source.require_snapshots()
        names, steps, skipped = source.select(layers), source.steps, source.skipped
        spectra = (_recorded(source, name) for name in names)
    else:
        found, skipped = weights.model_layers(source, layers)
        names, steps = [layer.name for layer in found], [0]
        spectra = ([matrix] for matrix in weights.observe(found, convolutions == "slices"))

    numbers = np.empty((len(METRICS), len(names), len(steps)))
    reasons = np.empty(numbers.shape[1:], object)
    for row, series in enumerate(spectra):
        for column, matrix in enumerate(series):
            numbers[:, row, column], causes = measure(matrix)
            reasons[row, column] = sys.intern("; ".join(causes))
            if progress:
                progress(1)
    columns = dict(zip(METRICS, numbers, strict=True))
    if traps:
        columns["traps"], causes_of_nan = weights.trap_counts(source, names, seed)
        for place, cause in causes_of_nan.items():
            if cause not in reasons[place]:
                reasons[place] = sys.intern("; ".join(filter(None, [reasons[place], cause])))
    return xr.Dataset(
        {name: (("layer", "step"), data) for name, data in (columns | {"reason": reasons}).items()},
        {"layer": names, "step": steps},
        {"convolutions": convolutions, "skipped": [f"{n}: {why}" for n, why in skipped.items()]},
    )


def spike_onsets(metrics: xr.Dataset) -> xr.DataArray:
    """The step at which each of a layer's final spikes left the bulk for good, by (layer, spike).

    Spike 0 is the largest. Steps at which the count is undefined are passed over, and a layer
    with fewer spikes than the others is padded with NaN.
    """
    counts = metric_by_layer_and_step(metrics, "spikes").values
    # The least count from each step on, which rises over the steps.
    lasting = np.fmin.accumulate(counts[:, ::-1], axis=1)[:, ::-1]
    onsets = np.full((len(counts), int(np.nan_to_num(lasting).max())), np.nan)
    for row, least, defined in zip(onsets, lasting, ~np.isnan(counts), strict=True):
        spikes = np.arange(int(least[defined].max(initial=0)))
        row[spikes] = metrics.step.values[defined][least[defined].searchsorted(spikes, "right")]
    coordinates = {"layer": metrics.layer.values, "spike": np.arange(onsets.shape[1])}
    return xr.DataArray(onsets, coordinates, name="onset")


def metric_by_layer_and_step(metrics: Any, name: str) -> xr.DataArray:
    if not isinstance(metrics, xr.Dataset) or not {"layer", "step"} <= set(metrics.dims):
        raise SpecdynError("expected the result of spectral_metrics, with its layers and steps")
    one_of("metric", name, [str(key) for key, data in metrics.items() if data.dtype.kind == "f"])
    return metrics[name].transpose("layer", "step")


def observed_steps(layer: xr.Dataset) -> Iterator[Observed]:
    """Each step of what `Run.read` returns."""
    values, norms = layer.singular_values.values, layer.frobenius_norm.values
    sides = [layer[name].values for name in ("input_vectors", "output_vectors") if name in layer]
    for index, (row, norm) in enumerate(zip(values, norms, strict=True)):
        vectors = (sides[0][index, 0], sides[1][index, 0]) if len(sides) == 2 else None
        yield Observed(row, norm, tuple(layer.attrs["shape"]), layer.attrs["dtype"], vectors)


def _recorded(run: Run, name: str) -> Iterator[Observed]:
    variables = ("singular_values", "frobenius_norm", "input_vectors", "output_vectors")
    for first in range(0, len(run.steps), _STEPS_AT_ONCE):
        part = run.at(run.steps[first : first + _STEPS_AT_ONCE])
        yield from observed_steps(part.read(name, variables))
