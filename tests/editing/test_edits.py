import numpy as np
import pytest

import specdyn
from specdyn import GavishDonoho, RandomVectors, RemoveTop, Truncate, edit_weight
from tests.editing import oracles

RNG = np.random.default_rng(0)
WEIGHT = RNG.standard_normal((30, 50))
U, S, VT = np.linalg.svd(WEIGHT, full_matrices=False)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-6)])
@pytest.mark.parametrize("rank", [0, 1, 7, 29, 30])
def test_truncation_and_removal_split_the_matrix(rank, dtype, tolerance):
    top, weight = (U[:, :rank] * S[:rank]) @ VT[:rank], WEIGHT.astype(dtype)
    np.testing.assert_allclose(edit_weight(weight, Truncate(rank)), top, atol=5 * tolerance)
    np.testing.assert_allclose(
        edit_weight(weight, RemoveTop(rank)), WEIGHT - top, atol=5 * tolerance
    )


def test_a_rank_that_the_matrix_already_has_changes_nothing():
    np.testing.assert_array_equal(edit_weight(WEIGHT, Truncate(99)), WEIGHT)


@pytest.mark.parametrize("side", ["input", "output"])
def test_random_vectors_keep_the_values_and_the_other_side(side):
    def scaled(q, seed=0):
        new = edit_weight(WEIGHT, RandomVectors(q, side, seed))
        return U.T @ new if side == "input" else VT @ new.T

    old, new = scaled(0), scaled(5)
    np.testing.assert_allclose(new[:5] @ new[:5].T, np.diag(S[:5] ** 2), atol=1e-10)
    np.testing.assert_allclose(new[5:], old[5:], atol=1e-12)
    np.testing.assert_allclose(scaled(2)[:2], new[:2], atol=1e-12)
    for other in (old, scaled(5, seed=1)):
        assert np.abs(np.vecdot(new[:5], other[:5]) / S[:5] ** 2).max() < 0.6


@pytest.mark.parametrize("shape", [(120, 120), (100, 400), (400, 100)])
def test_gavish_donoho(shape):
    (p, n), rng = shape, np.random.default_rng(1)
    strengths = max(shape) / n * np.array([20, 8, 4, 0.2])
    weight = 0.01 * oracles.spiked(p, n, strengths, rng)[0]
    u, s, vt = np.linalg.svd(weight, full_matrices=False)
    beta, unit = min(shape) / max(shape), oracles.sigma(s, shape) * np.sqrt(max(shape))
    assert unit == pytest.approx(0.01 * np.sqrt(max(shape)), rel=0.05)

    # Their published approximation of the threshold, in medians.
    kept = s > (0.56 * beta**3 - 0.95 * beta**2 + 1.82 * beta + 1.43) * np.median(s)
    np.testing.assert_allclose(edit_weight(weight, GavishDonoho()), (u * s * kept) @ vt, atol=1e-12)
    assert kept.sum() in (2, 3)

    # The shrinker is the true value times the cosines of both sides' vectors.
    y = s[s > (1 + np.sqrt(beta)) * unit] / unit
    x = np.sqrt((y**2 - beta - 1 + np.sqrt((y**2 - beta - 1) ** 2 - 4 * beta)) / 2)
    best = unit * x * (x**4 - beta) / np.sqrt((x**4 + beta * x**2) * (x**4 + x**2))
    expected = (u[:, : len(y)] * best) @ vt[: len(y)]
    np.testing.assert_allclose(edit_weight(weight, GavishDonoho(True)), expected, atol=1e-9)


@pytest.mark.parametrize("shrink", [False, True])
def test_gavish_donoho_without_noise_or_without_signal(shrink):
    low_rank = (U[:, :3] * S[:3]) @ VT[:3]
    np.testing.assert_allclose(edit_weight(low_rank, GavishDonoho(shrink)), low_rank, atol=1e-12)
    for flat in (np.eye(9), np.zeros((4, 5))):
        assert not edit_weight(flat, GavishDonoho(shrink)).any()


def test_bad_edits():
    for make, cause in (
        (lambda: Truncate(-1), "rank must be at least 0"),
        (lambda: RandomVectors(1, "left"), "side"),
        (lambda: edit_weight(WEIGHT, RemoveTop(31)), "at most 30"),
        (lambda: edit_weight(WEIGHT, Truncate), "an edit must be"),
    ):
        with pytest.raises(specdyn.SpecdynError, match=cause):
            make()
