"""Choose a layer and rank from a sweep, and say what that choice wins and costs."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import xarray as xr

from specdyn._checks import one_of
from specdyn.errors import SpecdynError, listing

Rule = Literal["held_out", "layer_oracle", "oracle"]
RULES: tuple[Rule, ...] = ("held_out", "layer_oracle", "oracle")

_KEPT_TRAINING_ACCURACY = 0.999
_CHANGES = ("change", "change_low", "change_high")


def select_projection(
    sweep: xr.Dataset,
    on: str | Iterable[str] | None = None,
    rule: Rule = "held_out",
    *,
    train: str | None = None,
    in_domain: str | None = None,
) -> xr.Dataset:
    """Choose among a sweep's projections for each test domain: each that has no role below.

    "No projection" always competes, and wins ties; other ties go to the higher rank.

    Args:
        on: the held-out domains, whose mean accuracy decides under the default rule.
        rule: "held_out" never sees test labels. "oracle" takes each test domain's best, and
            "layer_oracle" the least rank, in that basis, with 99.9% of the training accuracy.
            Both are upper bounds.
        train: the domain of training images, for "layer_oracle".
        in_domain: the domain on which the cost is measured; by default `train`.

    Returns:
        By `domain`: the chosen `method`, `layer` ("" for no projection), `rank` and `keep`;
        `accuracy`, `baseline_accuracy`, and `change` with `change_low` and `change_high`; the same
        changes as `in_domain_*`; and for oracles the `luck_bound`.
    """
    one_of("rule", rule, RULES)
    if not isinstance(sweep, xr.Dataset) or "projects" not in sweep or "step" in sweep.dims:
        raise SpecdynError("select_projection takes the result of sweep_ranks, at one step")
    held_out = [on] if isinstance(on, str) else list(on or ())
    if rule == "held_out" and not held_out:
        raise SpecdynError("name the held-out domain to choose `on`, or ask for an oracle `rule`")
    if rule == "layer_oracle" and train is None:
        raise SpecdynError("the layer oracle needs the name of the `train` domain")
    domains, in_domain = sweep.domain.values.tolist(), in_domain or train
    roles = [name for name in (*held_out, train, in_domain) if name is not None]
    if unknown := [name for name in roles if name not in domains]:
        raise SpecdynError(f"the sweep has no domain {unknown[0]!r}, only {listing(domains)}")
    if not (tests := [name for name in domains if name not in roles]):
        raise SpecdynError("the sweep has no domain left to test on")

    places = ["rank", "keep", "method", "layer"]
    cells = sweep.drop_vars("width").expand_dims([dim for dim in places if dim not in sweep.dims])
    cells = cells.sortby(["rank", "keep"], ascending=False).stack(cell=places)
    cells = cells.isel(cell=cells.projects.values)
    rows = []
    for domain in tests:
        gains = cells.change.sel(domain=held_out if rule == "held_out" else [domain]).mean("domain")
        chosen = cells.isel(cell=int(gains.argmax("cell"))) if (gains > 1e-12).any() else None  # type: ignore[arg-type]
        if chosen is not None and rule == "layer_oracle":
            chosen = _least_rank(cells, chosen, str(train))
        baseline, examples = (
            sweep[n].sel(domain=domain).item() for n in ("baseline_accuracy", "examples")
        )
        luck = (
            math.nan if rule == "held_out" else luck_bound(baseline, examples, cells.sizes["cell"])
        )
        row = _outcome(chosen, domain, in_domain)
        rows.append(
            row
            | {
                "baseline_accuracy": baseline,
                "accuracy": baseline + row["change"],
                "luck_bound": luck,
            }
        )
    return xr.Dataset(
        {name: ("domain", [row[name] for row in rows]) for name in rows[0]},
        {"domain": tests},
        {"rule": rule, "upper_bound": int(rule != "held_out"), "level": sweep.attrs["level"]},
    )


def luck_bound(accuracy: float, examples: int, candidates: int) -> float:
    """On average, the best of so many equally good candidates gains at most this by luck.

    >>> round(luck_bound(0.361, 30_000, 5 * 32), 4)
    0.0088
    """
    return math.sqrt(accuracy * (1 - accuracy) / examples * 2 * math.log(max(candidates, 1)))


def _least_rank(cells: xr.Dataset, oracle: xr.Dataset, train: str) -> xr.Dataset | None:
    training = cells.sel(domain=train)
    fits = (training.accuracy >= _KEPT_TRAINING_ACCURACY * training.baseline_accuracy).values
    for name in ("method", "layer", "keep"):
        fits = fits & (cells[name].values == oracle[name].item())
    return cells.isel(cell=np.flatnonzero(fits)[-1]) if fits.any() else None


def _outcome(chosen: xr.Dataset | None, domain: str, in_domain: str | None) -> dict[str, Any]:
    def change(name: str, where: str | None) -> float:
        if where is None:
            return math.nan
        return 0.0 if chosen is None else chosen[name].sel(domain=where).item()

    nothing = {"method": "", "layer": "", "rank": 0, "keep": 1.0}
    choice = nothing if chosen is None else {name: chosen[name].item() for name in nothing}
    changes = {name: change(name, domain) for name in _CHANGES}
    return choice | changes | {f"in_domain_{name}": change(name, in_domain) for name in _CHANGES}
