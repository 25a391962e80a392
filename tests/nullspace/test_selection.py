import numpy as np
import pytest
import torch
import xarray as xr
from sklearn.metrics import roc_auc_score

import specdyn
from specdyn import SpecdynError, select_projection
from tests.helpers import assert_same_state, drift, small_model, state_of
from tests.nullspace.oracles import features, random_batches


def sweep_of(**changes):
    """Changes by (layer a or b, rank 1, 2 or 4), from a baseline of 0.5. Rank 8 is full."""
    table = np.stack([np.pad(rows, ((0, 0), (0, 1))) for rows in changes.values()], axis=-1)[None]
    dims, count = ("method", "layer", "rank", "domain"), len(changes)
    shifts = {"change": 0, "change_low": -0.01, "change_high": 0.01, "accuracy": 0.5}
    return xr.Dataset(
        {name: (dims, table + shift) for name, shift in shifts.items()}
        | {"baseline_accuracy": ("domain", [0.5] * count), "examples": ("domain", [400] * count)}
        | {"projects": (dims[:3], [[[True] * 3 + [False]] * 2]), "width": ("layer", [8, 8])},
        {"method": ["pca"], "layer": ["a", "b"], "rank": [1, 2, 4, 8], "domain": list(changes)},
        {"level": 0.95},
    )


SWEEP = sweep_of(
    train=[[-0.3, -0.1, -0.02], [-0.2, -0.0004, 0]],
    held=[[0.1, 0.1, 0], [0, 0.05, 0]],
    test=[[-0.1, 0.02, 0], [0.2, 0.03, 0.01]],
)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("held_out", ("a", 2, 0.02, -0.1)),
        ("oracle", ("b", 1, 0.2, -0.2)),
        ("layer_oracle", ("b", 2, 0.03, -0.0004)),
    ],
)
def test_each_rule(rule, expected):
    chosen = select_projection(SWEEP, "held", rule, train="train").squeeze()
    assert (
        tuple(chosen[n].item() for n in ("layer", "rank", "change", "in_domain_change")) == expected
    )
    assert chosen.domain == "test" and chosen.change_low == expected[2] - 0.01
    assert chosen.attrs["upper_bound"] == (rule != "held_out")
    luck = np.nan if rule == "held_out" else 0.025 * np.sqrt(2 * np.log(6))
    np.testing.assert_allclose(chosen.luck_bound, luck)


def test_the_default_ignores_test_labels_and_may_choose_nothing():
    sweep = sweep_of(held=[[-0.1, 0, 0], [0, -0.1, 0]], test=[[0.3] * 3] * 2)
    chosen = select_projection(sweep, "held").squeeze()
    assert (chosen.layer, chosen.accuracy, chosen.change_high) == ("", 0.5, 0)
    assert select_projection(SWEEP.sel(layer="b"), "held", train="train")["rank"] == 2
    assert select_projection(SWEEP.sel(rank=[8]), "held", "oracle").layer.values.tolist() == [
        "",
        "",
    ]
    for options, cause in (
        ({}, "name the held-out domain"),
        ({"on": "hold"}, "no domain 'hold'"),
        ({"on": ["held", "test"]}, "no domain left"),
        ({"rule": "layer_oracle"}, "`train` domain"),
    ):
        with pytest.raises(SpecdynError, match=cause):
            select_projection(sweep, **options)


def test_occupancy_against_its_definition(model):
    scales = torch.logspace(0, -3, 12)
    train, home = ([x * scales for x, _ in random_batches((12,), (50, 30))] for _ in range(2))
    away = [x * scales + 0.1 * torch.randn_like(x) for x in home]
    bases = specdyn.fit_bases(model, train, "fc1", ["random", "pca"])
    result = specdyn.occupancy(model, bases, {"home": home, "away": away}, "home").squeeze("layer")

    z, *others = (
        features(model, "fc1", [(x, None) for x in data]).numpy() for data in (train, home, away)
    )
    _, s, vt = np.linalg.svd(z - z.mean(axis=0))
    rank = np.argmax(np.cumsum(s**2) >= 0.99 * np.sum(s**2)) + 1
    energy = ((np.stack(others) - z.mean(axis=0)) @ vt.T) ** 2
    outside, total = energy[..., rank:].sum(axis=2), energy.sum(axis=2)
    assert result.subspace_rank == rank < 8
    np.testing.assert_allclose(result.occupancy, outside.sum(axis=1) / total.sum(axis=1))
    np.testing.assert_allclose(result.example_occupancy, shares := (outside / total).ravel())
    expected = roc_auc_score(result.example_domain == "away", shares)
    assert result.auroc.values.tolist() == pytest.approx([0.5, expected]) and expected > 0.7


def test_a_sweep_over_a_runs_checkpoints(model, tmp_path):
    with specdyn.Recorder(model, tmp_path, checkpoint_every=2) as recorder:
        for step in range(5):
            drift(model, 0.2)
            recorder.snapshot(step)
    run, state, train = specdyn.open_run(tmp_path), state_of(model), random_batches((12,))
    domains = {name: random_batches((12,), classes=3) for name in "ab"}
    history = specdyn.sweep_checkpoints(model, run, train, domains, "act", reference="a")
    assert history.step.values.tolist() == [0, 2, 4]
    assert_same_state(model, state)

    earlier = run.load_weights(small_model(), 2)
    basis, at_step = specdyn.fit_basis(earlier, "act", train), history.sel(step=2, drop=True)
    assert at_step.loss.equals(specdyn.sweep_ranks(earlier, basis, domains).loss)
    assert (at_step.auroc == specdyn.occupancy(earlier, basis, domains, "a").auroc).all()
    assert select_projection(at_step, "a").domain == "b"
