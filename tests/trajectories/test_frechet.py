import numpy as np
import pytest

from specdyn.trajectories.frechet import frechet_mean
from tests.trajectories import oracles


@pytest.mark.parametrize("dim", [1, 2, 3, 20])
def test_agrees_with_geomstats_within_a_hemisphere(dim):
    noise = np.random.default_rng(dim).standard_normal((3, 30, dim + 1))
    batch = oracles.unit(np.eye(dim + 1)[-1] + 0.4 * noise / dim**0.5)
    for points, mean, total in zip(batch, *frechet_mean(batch), strict=True):
        np.testing.assert_allclose(mean, oracles.geomstats_mean(points), atol=1e-6)
        assert total == pytest.approx(oracles.arcs(points, mean))


@pytest.mark.parametrize(("dim", "slack"), [(1, 1e-9), (2, 1e-4)])
def test_finds_the_least_sum_for_points_all_over_the_sphere(dim, slack):
    rng = np.random.default_rng(0)
    batch = np.array([oracles.walk([0.6] * 40, dim + 1, rng) for _ in range(25)])
    for points, mean, total in zip(batch, *frechet_mean(batch), strict=True):
        assert total == pytest.approx(oracles.arcs(points, mean))
        assert total <= oracles.least_arcs(points) * (1 + slack)


def test_four_even_points_on_a_circle():
    points = np.array([[[1.0, 0], [0, 1], [-1, 0], [0, -1]]])
    assert frechet_mean(points)[1] == pytest.approx(5 * np.pi**2 / 4)


def test_the_mean_of_a_whole_equator_is_a_pole():
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    equator = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    mean, total = frechet_mean(equator[None])
    assert abs(mean[0, 2]) == pytest.approx(1) and total == pytest.approx(40 * (np.pi / 2) ** 2)
