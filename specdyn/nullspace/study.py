"""A sweep with its occupancy and every rule's choice: what the command and the demo show."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import xarray as xr
from torch import nn

from specdyn.evaluation.outcomes import Progress
from specdyn.nullspace.basis import Basis
from specdyn.nullspace.energy import occupancy
from specdyn.nullspace.history import sweep_checkpoints
from specdyn.nullspace.selection import RULES, select_projection
from specdyn.nullspace.sweep import sweep_ranks
from specdyn.recording.run import Run

Domains = Mapping[str, Iterable[Any]]


@dataclass(frozen=True)
class Study:
    """`basis` is the one chosen on the `held_out` domains, or None for no projection."""

    sweep: xr.Dataset
    occupancy: xr.Dataset
    selections: dict[str, xr.Dataset]
    held_out: list[str]
    basis: Basis | None
    history: xr.Dataset | None = None


def run_study(
    model: nn.Module,
    bases: list[Basis],
    domains: Domains,
    held_out: list[str],
    train: str,
    in_domain: str,
    ranks: Iterable[int] | None = None,
    keep: float | Iterable[float] = 0.0,
    progress: Progress = None,
) -> Study:
    """`sweep_ranks`, `occupancy` and every rule of `select_projection`, for `write_report`.

    `held_out`, `train` and `in_domain` name domains, in the roles that `select_projection` gives.
    """
    sweep = sweep_ranks(model, bases, domains, ranks, keep, progress=progress)
    shares = occupancy(model, bases, domains, in_domain, progress=progress)
    selections = {
        str(rule): select_projection(sweep, held_out, rule, train=train, in_domain=in_domain)
        for rule in RULES
    }
    choice = selections["held_out"].isel(domain=0)
    place = choice.method.item(), choice.layer.item()
    basis = next((basis for basis in bases if (basis.method, basis.layer) == place), None)
    return Study(sweep, shares, selections, held_out, basis)


def follow_over_training(
    study: Study,
    model: nn.Module,
    run: Run,
    train_loader: Iterable[Any],
    domains: Domains,
    progress: Progress,
    **fitting: Any,
) -> Study:
    """Add the chosen projection at each kept step; with none, the last layer at full rank."""
    if study.basis:
        choice = study.selections["held_out"].isel(domain=0)
        layer, method, rank = study.basis.layer, study.basis.method, choice["rank"].item()
        keep = choice.keep.item()
    else:
        layer, method, rank = study.sweep.layer.values[-1], "pca", study.sweep.width.values[-1]
        keep = 0.0
    options = fitting | {"keep": keep, "reference": study.occupancy.attrs["reference"]}
    history = sweep_checkpoints(
        model, run, train_loader, domains, str(layer), method, rank, progress=progress, **options
    )
    return replace(study, history=history.squeeze(["method", "layer", "rank"]))
