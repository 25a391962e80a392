import numpy as np
import pytest

from specdyn.spectra.power_law import fit_power_law


def every_start(squares):
    ascending, fits = np.sort(squares), []
    for first in range(len(ascending) - 1):
        tail = ascending[first:] / ascending[first]
        alpha = 1 + len(tail) / np.log(tail).sum()
        distance = np.abs(1 - tail ** (1 - alpha) - np.arange(len(tail)) / len(tail)).max()
        fits.append((distance, alpha, len(tail), np.sqrt(ascending[first])))
    return min(fits)


@pytest.mark.parametrize("size", [10, 63, 200, 1500])
@pytest.mark.parametrize("seed", range(4))
def test_the_fit_is_that_of_trying_every_start(size, seed):
    rng = np.random.default_rng(seed)
    for squares in (1 + rng.pareto(2, size), rng.random(size), rng.lognormal(size=size)):
        fit = fit_power_law(np.sqrt(np.sort(squares))[::-1])
        assert (fit.distance, fit.alpha, fit.size, fit.start) == pytest.approx(every_start(squares))


def test_the_error_is_the_spread_of_the_estimate():
    rng = np.random.default_rng(0)
    samples = np.sqrt(np.sort(1 + rng.pareto(2, (100, 1000))))[:, ::-1]
    misses = [(fit.alpha - 3) / fit.error for fit in map(fit_power_law, samples)]
    assert abs(np.mean(misses)) < 0.4 and 0.7 < np.std(misses) < 1.5


def test_ties_at_the_top_are_no_tail():
    assert fit_power_law(np.ones(20)) is None
    assert fit_power_law(np.array([2.0] * 10 + [1.0] * 10)).start == 1
