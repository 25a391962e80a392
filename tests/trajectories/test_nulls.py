import numpy as np
import pytest
from scipy import stats

from specdyn import SpecdynError, fit_sphere, random_walk_baseline
from specdyn.trajectories import nulls
from specdyn.trajectories.alignment import step_angles
from specdyn.trajectories.spheres import fit_spheres
from tests.trajectories import oracles

UNEVEN = np.array([1.2, *np.geomspace(0.4, 0.02, 19)])


@pytest.mark.parametrize("ambient", [3, 20, 21, 22, 500])
def test_walks_repeat_the_step_angles(ambient):
    for path in nulls.isotropic_walks(UNEVEN, ambient, 3, np.random.default_rng(0)):
        np.testing.assert_allclose(np.linalg.norm(path, axis=1), 1)
        np.testing.assert_allclose(np.arccos(np.sum(path[1:] * path[:-1], axis=1)), UNEVEN)
        np.testing.assert_allclose(step_angles(path), UNEVEN)


def test_the_mean_overlap_of_the_ends_is_the_product_of_the_cosines():
    paths = nulls.isotropic_walks(np.full(100, 0.05), 3072, 300, np.random.default_rng(0))
    assert paths[:, -1, 0].mean() == pytest.approx(np.cos(0.05) ** 100, abs=5e-4)


@pytest.mark.parametrize("ambient", [5, 22, 200])
@pytest.mark.parametrize("kind", ["great", "small"])
def test_scores_are_distributed_as_those_of_full_dimensional_walks(ambient, kind):
    rng = np.random.default_rng(1)
    direct = np.array([oracles.walk(UNEVEN, ambient, rng) for _ in range(500)])
    fits, baseline = fit_spheres(direct, 1, kind), random_walk_baseline(direct[0], 1, kind)
    assert stats.ks_2samp(fits.score, baseline.score).pvalue > 0.01
    assert stats.ks_2samp(fits.rss, baseline.rss).pvalue > 0.01


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_small_steps_reach_the_closed_form_limit(dim):
    path = oracles.walk([0.001] * 100, 3072, np.random.default_rng(0))
    limit = 6 / np.pi**2 * sum(1 / j**2 for j in range(1, dim + 1))
    assert random_walk_baseline(path, dim, walks=200).null_mean == pytest.approx(limit, abs=0.004)


def test_p_values_are_uniform_for_walks_and_least_for_a_drift():
    rng = np.random.default_rng(0)
    paths = [oracles.walk(UNEVEN, 50, rng) for _ in range(100)]
    p_values = [random_walk_baseline(p, walks=99, seed=n).p_value for n, p in enumerate(paths)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    drifting = oracles.walk([0.05] * 30, 50, rng, drift=1)
    baseline = random_walk_baseline(drifting, walks=99)
    assert baseline.p_value == 1 / 100 and baseline.observed == fit_sphere(drifting).score


def test_a_sphere_that_every_walk_fills_is_not_significant():
    assert random_walk_baseline(oracles.walk(UNEVEN, 3, np.random.default_rng(0))).p_value == 1


def test_the_seed_alone_decides_the_result(monkeypatch):
    path, done = oracles.walk(UNEVEN, 50, np.random.default_rng(0)), []
    first = random_walk_baseline(path, walks=1500, progress=done.append)
    monkeypatch.setattr(nulls, "allowed_threads", lambda: 1)
    assert first.identical(random_walk_baseline(path * np.c_[(-1) ** np.arange(21)], walks=1500))
    assert not first.score.equals(random_walk_baseline(path, walks=1500, seed=1).score)
    assert sum(done) == len(np.unique(first.score)) == 1500


def test_a_still_path_has_no_p_value():
    baseline = random_walk_baseline(np.ones((9, 5)))
    assert np.isnan(baseline.p_value) and "does not move" in baseline.attrs["reason"]


@pytest.mark.parametrize("options", [{"walks": 0}, {"walks": 10**9}, {"null": "x"}, {"seed": -1}])
def test_bad_input(options):
    with pytest.raises(SpecdynError, match=next(iter(options))):
        random_walk_baseline(np.eye(5), **options)
