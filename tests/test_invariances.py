"""What must not matter: scale, transposition, signs, rotations and the batch size."""

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from scipy.stats import ortho_group
from torch import nn

import specdyn

SCALE_FREE = ["stable_rank", "relative_gap", "rank", "effective_rank", "entropy", "spikes"]
SCALE_FREE += ["signal_rank", "mp_soft_rank", "alpha", "tail_size"]


@pytest.fixture(params=range(5))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def weight(rng):
    """Three spikes in noise, of any shape."""
    rows, columns = rng.integers(20, 70, 2)
    signal = rng.standard_normal((rows, 3)) * [3, 2, 1] @ rng.standard_normal((3, columns))
    return signal + rng.standard_normal((rows, columns))


def rotation(size, rng):
    return ortho_group.rvs(size, random_state=rng)


def transformed(weight, rng):
    """Functions of a matrix that keep its spectrum's shape, with their factor on its values."""
    rows, columns = weight.shape
    factor, left, right = 10 ** rng.uniform(-9, 9), rotation(rows, rng), rotation(columns, rng)
    signs = rng.choice([-1, 1], columns)
    return [
        (lambda w: factor * w, factor),
        (lambda w: w.T, 1),
        (lambda w: -w * signs, 1),
        (lambda w: left @ w @ right, 1),
    ]


def layer_of(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = torch.tensor(weight.copy())
    return layer


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-6), ("f8", 1e-13)])
def test_spectra(weight, rng, dtype, tolerance):
    values = specdyn.spectrum(weight.astype(dtype)).singular_values
    for change, factor in transformed(weight, rng):
        found = specdyn.spectrum(change(weight).astype(dtype)).singular_values / factor
        assert_allclose(found, values, rtol=0, atol=tolerance * values[0])
    one, other = specdyn.spectrum(weight, 3), specdyn.spectrum(weight.T, 3)
    assert_allclose(np.abs(one.input_vectors @ other.output_vectors.T), np.eye(3), atol=1e-10)


def test_metrics(weight, rng):
    expected = specdyn.spectral_metrics(layer_of(weight))[SCALE_FREE]
    assert expected.to_dataarray().notnull().all()
    for change, _ in transformed(weight, rng):
        found = specdyn.spectral_metrics(layer_of(change(weight)))[SCALE_FREE]
        xr.testing.assert_allclose(found, expected, rtol=1e-8)


@pytest.mark.parametrize(
    "edit", [specdyn.Truncate(2), specdyn.RemoveTop(2), specdyn.GavishDonoho(shrink=True)]
)
def test_edits_commute(weight, rng, edit):
    for change, factor in transformed(weight, rng):
        expected = change(specdyn.edit_weight(weight, edit))
        assert_allclose(specdyn.edit_weight(change(weight), edit), expected, atol=1e-9 * factor)


def test_james_stein_turns_with_its_prior(weight, rng):
    prior = rng.standard_normal((2, weight.shape[1]))
    expected = specdyn.james_stein(weight, 2, prior=prior)
    left, right = (rotation(size, rng) for size in weight.shape)
    found = specdyn.james_stein(-1e5 * left @ weight @ right, 2, prior=-3 * prior[::-1] @ right)
    assert_allclose(found / -1e5, left @ expected @ right, atol=1e-9)
    assert_allclose(specdyn.james_stein(weight.T, 2, "output", prior).T, expected, atol=1e-9)
    assert not np.allclose(expected, weight, atol=1e-3)


def test_comparisons(weight, rng):
    moved = weight + 0.3 * rng.standard_normal(weight.shape)
    expected = specdyn.compare(layer_of(weight), layer_of(moved))
    for change, _ in transformed(weight, rng):
        found = specdyn.compare(layer_of(change(weight)), layer_of(change(moved)))
        assert_allclose(np.sort(found.angle, 1), np.sort(expected.angle, 1), atol=1e-7)
        assert_allclose(found.relative_change, expected.relative_change)


def test_paths(rng):
    path = 5 + np.cumsum(rng.standard_normal((15, 30)), axis=0)
    turned = path @ rotation(30, rng) * 10 ** rng.uniform(-9, 9)
    resized = turned * rng.choice([-1, 1], (15, 1)) * rng.uniform(0.1, 9, (15, 1))
    for kind in ("great", "small"):
        assert_allclose(*(specdyn.fit_sphere(p, 2, kind).score for p in (path, resized)), 1e-6)
    baselines = (specdyn.random_walk_baseline(p, null="all", walks=9) for p in (path, resized))
    assert_allclose(*(baseline.score for baseline in baselines), 1e-5)
    pcas = (specdyn.trajectory_pca(p) for p in (path, turned[0] - turned))
    assert_allclose(*(pca.explained_variance_ratio for pca in pcas), 1e-7)
    assert_allclose(*(specdyn.sign_flip_baseline(p, 9).share for p in (path, -turned)), 1e-4)


def test_batch_sizes(rng):
    torch.manual_seed(rng.integers(99))
    model = nn.Sequential(nn.Conv1d(3, 6, 2), nn.Tanh(), nn.Flatten(), nn.Linear(24, 7)).double()
    inputs, labels = torch.randn(23, 3, 5).double(), torch.randint(7, (23,))

    def results(size):
        loader = list(zip(inputs.split(size), labels.split(size), strict=True))
        basis, domains = specdyn.fit_basis(model, "1", loader), {"all": loader}
        return [
            xr.DataArray(basis.vectors),
            specdyn.evaluate(model, loader),
            specdyn.occupancy(model, basis, domains, rank=2),
            specdyn.sweep_ranks(model, basis, domains),
            specdyn.sweep_shrinkage(model, basis, domains),
            specdyn.sweep_james_stein(model, loader, "3", range(3))[["top1", "loss"]],
        ]

    for size in (1, int(rng.integers(2, 22))):
        for found, expected in zip(results(size), results(23), strict=True):
            xr.testing.assert_allclose(found, expected, atol=1e-7)


def test_projection_turns_with_the_features(rng):
    inputs, labels = torch.tensor(rng.standard_normal((40, 6)) * np.arange(1, 7)), np.arange(40) % 3
    head, turn = rng.standard_normal((3, 6)), 7 * rotation(6, rng)

    def losses(model, features):
        loader = [(features, labels)]
        bases = specdyn.fit_bases(model, loader, "input", ["pca", "jacobian"])
        return specdyn.sweep_ranks(model, bases, {"all": loader}, [1, 2]).loss

    turned = losses(layer_of(head @ turn / 49), inputs @ torch.tensor(turn))
    assert_allclose(turned, losses(layer_of(head), inputs), 1e-5)
