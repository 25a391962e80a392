import numpy as np
import pytest
import torch
import xarray as xr

from specdyn import SpecdynError, fit_sphere
from specdyn.trajectories.spheres import fit_spheres
from tests.trajectories import oracles

SPHERES = pytest.mark.parametrize(
    ("dim", "kind"), [(dim, kind) for dim in (1, 2, 3) for kind in ("great", "small")]
)


def some_path(seed=0, angle=0.1, drift=0.3):
    return oracles.walk([angle] * 30, 40, np.random.default_rng(seed), drift)


@pytest.mark.parametrize("arc", [2 * np.pi, 0.3])
def test_a_known_circle(arc):
    t = np.linspace(0, arc, 50, endpoint=False)
    circle = np.column_stack([0.6 * np.cos(t), 0.6 * np.sin(t), 0.8 + 0 * t, 0 * t])
    small = fit_sphere(circle, 1, "small")
    assert (small.radius, small.score) == pytest.approx((0.6, 1))
    np.testing.assert_allclose(small.center, [0, 0, 0.8, 0], atol=1e-9)
    assert fit_sphere(circle, 2, "great").score == pytest.approx(1)
    assert fit_sphere(circle, 2, "small").score == pytest.approx(1)


@pytest.mark.parametrize("signs", [(1, 1, 1, 1), (1, -1, -1, 1), (1, 1, -1, -1)])
def test_four_even_points_on_a_great_circle(signs):
    points = np.array([[1.0, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]]) * np.c_[list(signs)]
    assert fit_sphere(points, 1).variance == pytest.approx(5 * np.pi**2 / 4)


@SPHERES
@pytest.mark.parametrize(("angle", "drift"), [(0.05, 0), (0.1, 0.5), (0.5, 0)])
def test_agrees_with_the_plain_iteration(dim, kind, angle, drift):
    points = some_path(dim, angle, drift)
    fit = fit_sphere(points, dim, kind)
    rss, radius, coordinates = oracles.fit(points, dim, kind, rounds=3000)
    assert fit.rss == pytest.approx(rss, rel=1e-5)
    assert fit.radius == pytest.approx(radius, rel=2e-3)
    variance = rss + radius**2 * oracles.least_arcs(coordinates)
    assert fit.score == pytest.approx(1 - rss / variance, abs=1e-4)


@SPHERES
def test_the_fields_describe_one_sphere(dim, kind):
    points = some_path()
    fit = fit_sphere(points, dim, kind)
    projections = fit.center.values + fit.radius.item() * fit.coordinates.values @ fit.basis.values
    np.testing.assert_allclose(np.linalg.norm(projections, axis=1), 1)
    np.testing.assert_allclose(np.linalg.norm(points - projections, axis=1), fit.residual)
    assert np.square(fit.residual).sum() == pytest.approx(fit.rss.item())
    mean = fit.basis.values @ (fit.frechet_mean - fit.center).values / fit.radius.item()
    arcs = fit.radius.item() ** 2 * oracles.arcs(fit.coordinates.values, mean)
    assert fit.variance == pytest.approx(fit.rss.item() + arcs)
    assert fit.coordinates[-1, 1] > fit.coordinates[0, 1]


@SPHERES
@pytest.mark.parametrize("seed", range(3))
def test_is_blind_to_signs_lengths_and_rotations(dim, kind, seed):
    rng, points = np.random.default_rng(seed), some_path(seed)
    factors = rng.choice([-1, 1], (len(points), 1)) * 10.0 ** rng.uniform(
        -200, 200, (len(points), 1)
    )
    rotation = np.linalg.qr(rng.standard_normal((90, 40))).Q.T
    plain, disguised = (
        fit_sphere(path, dim, kind) for path in (points, factors * points @ rotation)
    )
    assert disguised.score == pytest.approx(plain.score.item(), abs=1e-8)
    np.testing.assert_allclose(disguised.coordinates, plain.coordinates, atol=1e-5)


@SPHERES
def test_tiny_steps_lose_no_accuracy(dim, kind):
    small, tiny = (fit_sphere(some_path(angle=angle), dim, kind) for angle in (1e-4, 1e-7))
    assert tiny.score == pytest.approx(small.score.item(), abs=1e-4)
    assert tiny.rss / 1e-14 == pytest.approx(small.rss.item() / 1e-8, rel=1e-3)


@SPHERES
def test_a_fit_does_not_depend_on_its_batch(dim, kind):
    batch = np.array([some_path(seed, angle) for seed, angle in enumerate([0.01, 0.3, 1] * 3)])
    alone = [fit_spheres(path[None], dim, kind).score[0] for path in batch]
    np.testing.assert_allclose(fit_spheres(batch, dim, kind).score, alone, atol=1e-9)


@pytest.mark.parametrize("kind", ["great", "small"])
def test_a_path_that_only_flips_has_no_length_and_no_score(kind):
    vector = some_path()[0]
    fit = fit_sphere(np.array([vector, -vector] * 4), 2, kind)
    assert fit.variance < 1e-20 and np.isnan(fit.score) and "does not move" in fit.attrs["reason"]


def test_takes_tensors_and_keeps_labels():
    points = some_path()
    labelled = xr.DataArray(points.T, dims=("input", "step"), coords={"step": 10 * np.arange(31)})
    fit = fit_sphere(labelled)
    assert fit.step[-1] == 300 and fit.frechet_mean.dims == ("input",)
    assert fit_sphere(torch.tensor(points, requires_grad=True)).score == pytest.approx(fit.score)


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        (some_path()[:3], {}, "too few steps.*at least 4, and it has 3"),
        (some_path()[:4], {"kind": "small"}, "at least 5"),
        (some_path()[:, :2], {}, "at least 3 entries"),
        (some_path()[0], {}, r"shaped \(step, p\)"),
        (np.vstack([some_path(), np.full(40, np.nan)]), {}, "not finite at step 31"),
        (np.vstack([np.zeros(40), some_path()]), {}, "zero or not finite at step 0"),
        (np.ones((10_001, 3)), {}, "at most 10,000 steps"),
        (some_path(), {"dim": 0}, "dim must be at least 1"),
        (some_path(), {"kind": "tiny"}, "'great' or 'small'"),
    ],
)
def test_bad_input(path, options, cause):
    with pytest.raises(SpecdynError, match=cause):
        fit_sphere(path, **options)
