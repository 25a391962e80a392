import itertools

import numpy as np
import pytest

from specdyn import SpecdynError, johnson_lindenstrauss

POINTS = np.random.default_rng(0).standard_normal((30, 500))


def test_the_distortion_is_that_of_the_worst_pair_and_within_the_bound():
    result = johnson_lindenstrauss(POINTS, epsilon=0.3)
    after = result.coordinates.values
    ratios = [
        np.sum((after[i] - after[j]) ** 2) / np.sum((POINTS[i] - POINTS[j]) ** 2)
        for i, j in itertools.combinations(range(30), 2)
    ]
    assert result.bound == after.shape[1] == np.ceil(8 * np.log(30) / 0.09)
    assert result.distortion == pytest.approx(np.abs(np.subtract(ratios, 1)).max())
    assert result.distortion < 0.3 < johnson_lindenstrauss(POINTS, dim=3).distortion


def test_the_seed_fixes_one_linear_map():
    whole, part = (johnson_lindenstrauss(p, dim=5).coordinates for p in (POINTS, 2 * POINTS[:4]))
    np.testing.assert_allclose(2 * whole[:4], part)
    assert not whole.equals(johnson_lindenstrauss(POINTS, dim=5, seed=1).coordinates)


@pytest.mark.parametrize("options", [{"epsilon": 1.5}, {"epsilon": "x"}, {"dim": 10**9}])
def test_bad_input(options):
    with pytest.raises(SpecdynError, match=next(iter(options))):
        johnson_lindenstrauss(POINTS, **options)
