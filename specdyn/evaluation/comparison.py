"""Accuracy and loss as xarray results, with paired intervals and an honest best of a sweep."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from torch import nn

from specdyn._checks import whole_number
from specdyn.errors import SpecdynError
from specdyn.evaluation.outcomes import Outcomes, Progress, measure
from specdyn.evaluation.statistics import mean_interval, paired_share_interval

_TOPS = {"top1": 1, "top5": 5}


def evaluate(
    model: nn.Module, loader: Iterable[Any], *, classes: Any = None, progress: Progress = None
) -> xr.Dataset:
    """Score a classifier on its own device, in eval mode.

    Args:
        loader: yields (inputs, labels).
        classes: the only outputs that compete, as for ImageNet-R. `load_images` sets them itself.
        progress: called with the number of examples just finished.

    Returns:
        `top1`, `top5` and the cross-entropy `loss`; and by `example`, the `label`, `prediction`,
        `example_loss` and `label_rank`, which is 0 where the model is right.
    """
    outcomes = measure(model, loader, classes=classes, progress=progress)
    return _scores(outcomes, "variant").isel(variant=0)


def check_level(level: Any) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise SpecdynError(f"level must lie between 0 and 1, not {level!r}")


def compared(
    outcomes: Outcomes, dim: str, labels: Sequence[Any], unchanged: Sequence[bool], level: float
) -> xr.Dataset:
    """Each variant's scores along `dim`, beside the `baseline_*` ones and the changes from them."""
    scores = _scores(outcomes, dim)
    baseline = scores.isel({dim: 0}).drop_vars("label")
    result = scores.isel({dim: slice(1, None)}).assign_coords({dim: list(labels)})
    result = result.assign({f"baseline_{name}": value for name, value in baseline.items()})
    result = result.assign(unchanged=(dim, np.array(unchanged, bool))).assign_attrs(level=level)
    return result.assign(_changes(result, dim))


def best_of(sweep: xr.Dataset, seed: int = 0) -> xr.Dataset:
    """Choose a sweep's best top-1 on a random half of the examples, and score it on the other.

    The unedited model competes too. It wins a tie, and otherwise the earlier variant does.

    Args:
        sweep: the result of a sweep, or a selection of its variants.

    Returns:
        `best`, the winner's label, which is 0 or "" for the unedited model; `held_out(example)`;
        and on those examples `best_top1`, `best_baseline_top1` and `best_top1_change` with its
        `_low` and `_high`, and the same for `top5` and `loss`. NaN if there is only one example.
    """
    if not isinstance(sweep, xr.Dataset) or "unchanged" not in sweep or sweep.unchanged.ndim != 1:
        raise SpecdynError("best_of takes the result of a sweep, with its axis of variants")
    dim, count = str(sweep.unchanged.dims[0]), sweep.sizes["example"]
    held_out = np.random.default_rng(whole_number("seed", seed, 0)).permutation(count) < count // 2
    right = (sweep.label_rank.values[:, ~held_out] == 0).sum(axis=1)
    wins = right.max() > (sweep.baseline_label_rank.values[~held_out] == 0).sum()
    chosen = sweep.isel({dim: [right.argmax()], "example": held_out if count > 1 else [0]})
    if not wins:
        for name in ("label_rank", "example_loss"):
            chosen[name] = chosen[f"baseline_{name}"].expand_dims(dim)
        chosen["unchanged"] = (dim, [True])
    values = {name: column[0] for name, (_, column) in _changes(chosen, dim).items()}
    for prefix in ("", "baseline_"):
        means = _means(chosen[f"{prefix}label_rank"].values, chosen[f"{prefix}example_loss"].values)
        values |= {prefix + name: mean.item() for name, mean in means.items()}
    label = chosen[dim].values[0]
    return xr.Dataset(
        {"best": label if wins else np.zeros_like(label), "held_out": ("example", held_out)}
        | {f"best_{name}": value if count > 1 else np.nan for name, value in values.items()}
    )


def _scores(outcomes: Outcomes, dim: str) -> xr.Dataset:
    by_example = {
        "prediction": outcomes.prediction,
        "label_rank": outcomes.rank,
        "example_loss": outcomes.loss,
    }
    return xr.Dataset(
        {name: (dim, mean) for name, mean in _means(outcomes.rank, outcomes.loss).items()}
        | {"label": ("example", outcomes.label)}
        | {name: ((dim, "example"), values) for name, values in by_example.items()}
    )


def _means(rank: np.ndarray, loss: np.ndarray) -> dict[str, np.ndarray]:
    shares = {name: (rank < top).mean(axis=-1) for name, top in _TOPS.items()}
    return shares | {"loss": loss.mean(axis=-1, dtype=np.float64)}


def _changes(result: xr.Dataset, dim: str) -> dict[str, tuple[str, np.ndarray]]:
    """Each metric's change from the baseline, with the ends of its paired interval."""
    level, count = result.attrs["level"], result.sizes["example"]
    rows = {name: np.zeros((result.sizes[dim], 3)) for name in (*_TOPS, "loss")}
    for row in np.flatnonzero(~result.unchanged.values):
        for name, top in _TOPS.items():
            now, before = (
                result.label_rank.values[row] < top,
                result.baseline_label_rank.values < top,
            )
            gained, lost = int(np.sum(now & ~before)), int(np.sum(before & ~now))
            interval = paired_share_interval(gained, lost, count, level)
            rows[name][row] = (gained - lost) / count, *interval
        with np.errstate(invalid="ignore"):  # infinite losses
            losses = result.example_loss.values[row].astype(float)
            differences = losses - result.baseline_example_loss.values
            rows["loss"][row] = differences.mean(), *mean_interval(differences, level)
    return {
        f"{name}_change{end}": (dim, column)
        for name, table in rows.items()
        for end, column in zip(("", "_low", "_high"), table.T, strict=True)
    }
