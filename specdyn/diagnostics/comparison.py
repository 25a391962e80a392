"""Two steps, runs, models or checkpoints, layer by layer."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy.linalg import subspace_angles

from specdyn._checks import matching_layers, whole_number
from specdyn.errors import SpecdynError, listing
from specdyn.recording.run import Run, open_run
from specdyn.spectra.result import SIDES, Spectrum

if TYPE_CHECKING:
    from specdyn.spectra.source import MatrixSource


def compare(
    first: Any, second: Any, layers: str | Iterable[str] | None = None, top_k: int = 4
) -> xr.Dataset:
    """How far each layer's leading subspaces turned, and the spectrum of `second` − `first`.

    Args:
        first, second: each a model, a run (at its last step) or a `(run, step)` pair; or two
            checkpoint files, whose matrices are taken to be stored (out, in, ...).
        top_k: the dimension of the subspaces; less for a layer that has fewer vectors.

    Returns:
        For the layers of the same name and shape: `angle(layer, side, mode)`, the principal angles
        in radians, ascending; and where both weights are at hand, the `difference(layer, index)`'s
        singular values, its `difference_stable_rank`, and its norm over the first's, as
        `relative_change`. `reason` explains NaN, other than padding. The attrs `only_in_first`,
        `only_in_second` and `reshaped` name the other layers.
    """
    top_k = whole_number("top_k", top_k, 1)
    one, other = _Side.of(first), _Side.of(second)
    if one.is_file != other.is_file:
        raise SpecdynError(
            "a checkpoint file does not say which side of a matrix is its input; compare it with "
            "another file, or load it into a model"
        )
    every = list(one.shapes | other.shapes)
    wanted = every if layers is None else matching_layers(layers, every)
    unpaired = {
        "only_in_first": [name for name in wanted if name not in other.shapes],
        "only_in_second": [name for name in wanted if name not in one.shapes],
    }
    shared = [name for name in wanted if name in one.shapes and name in other.shapes]
    unpaired["reshaped"] = [name for name in shared if one.shapes[name] != other.shapes[name]]
    if not (names := [name for name in shared if name not in unpaired["reshaped"]]):
        raise SpecdynError(
            f"no layer has the same name and shape in both; the first has "
            f"{listing(list(one.shapes), 3)}, and the second {listing(list(other.shapes), 3)}"
        )

    before, after = one.spectra(names, top_k), other.spectra(names, top_k)
    changes = {}
    if one.has_weights and other.has_weights:
        changes = _weights().difference_spectra(one.matrices(names), other.matrices(names), names)
    rows = [_row(a, b, changes.get(n), top_k) for n, a, b in zip(names, before, after, strict=True)]
    return xr.Dataset(
        {
            "angle": (("layer", "side", "mode"), _padded([row.angles for row in rows])),
            "difference": (("layer", "index"), _padded([row.difference for row in rows])),
            "difference_stable_rank": ("layer", [row.stable_rank for row in rows]),
            "relative_change": ("layer", [row.relative_change for row in rows]),
            "reason": ("layer", [row.reason for row in rows]),
        },
        {"layer": names, "side": list(SIDES)},
        unpaired,
    )


@dataclass
class _Side:
    """A run at a step, or else matrices by name."""

    shapes: dict[str, tuple[int, int]]
    held: "dict[str, MatrixSource]" = field(default_factory=dict)
    run: Run | None = None
    step: int = 0
    is_file: bool = False

    @classmethod
    def of(cls, source: Any) -> "_Side":
        source, step = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
        if isinstance(source, str | os.PathLike):
            source = Path(source).expanduser()
            source = open_run(source) if source.is_dir() else source
        if isinstance(source, Run):
            step = source.step_or_last(step)
            return cls({name: source.describe(name).shape for name in source}, {}, source, step)
        if step is not None:
            raise SpecdynError("only a run has steps to choose from")
        held = _weights().named_matrices(source)
        return cls({n: m.shape for n, m in held.items()}, held, is_file=isinstance(source, Path))

    @property
    def has_weights(self) -> bool:
        return self.run is None or self.step in self.run.checkpoint_steps

    def spectra(self, names: list[str], top_k: int) -> list[Spectrum]:
        if self.run:
            return [self.run.spectrum(name, self.step) for name in names]
        return _weights().decompose_all([self.held[name] for name in names], top_k, "top")

    def matrices(self, names: list[str]) -> "dict[str, MatrixSource]":
        return _weights().kept_matrices(self.run, self.step, names) if self.run else self.held


def _weights() -> Any:
    from specdyn.diagnostics import weights  # a run's spectra need no torch

    return weights


@dataclass
class _Row:
    angles: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))
    difference: np.ndarray = field(default_factory=lambda: np.empty(0))
    stable_rank: float = np.nan
    relative_change: float = np.nan
    reason: str = ""


def _row(before: Spectrum, after: Spectrum, change: Spectrum | None, top_k: int) -> _Row:
    if not (before.is_finite and after.is_finite):
        return _Row(reason="the weights hold NaN or infinity")
    row, pair = _Row(), (before, after)
    # The vector of a zero value is arbitrary.
    counts = (np.count_nonzero(s.rounded_values()[: len(s.input_vectors)]) for s in pair)
    if modes := min(top_k, *counts):
        spans = ([s.vectors(side)[:modes].T.astype(float) for s in pair] for side in SIDES)
        row.angles = np.sort([subspace_angles(*span) for span in spans])
    else:
        row.reason = "a matrix is zero"
    if change is None:
        row.reason = row.reason or "the difference needs both weights, which were not kept"
        return row
    row.difference, norm = change.singular_values, change.frobenius_norm
    row.relative_change = norm / before.frobenius_norm if before.frobenius_norm else np.nan
    if norm:
        row.stable_rank = (norm / row.difference[0]) ** 2
    else:
        row.reason = row.reason or "the weights are equal"
    return row


def _padded(arrays: list[np.ndarray]) -> np.ndarray:
    width = max(1, *(array.shape[-1] for array in arrays))
    result = np.full((len(arrays), *arrays[0].shape[:-1], width), np.nan)
    for row, array in zip(result, arrays, strict=True):
        row[..., : array.shape[-1]] = array
    return result
