import numpy as np
import pytest
import torch

import specdyn
from specdyn.spectra import krylov
from tests.helpers import assert_is_svd


@pytest.fixture
def iterated(monkeypatch):
    """Let small matrices iterate, and list whether each converged."""
    outcomes, original = [], krylov.leading_triplets

    def watched(*arguments):
        outcomes.append(result := original(*arguments))
        return result

    monkeypatch.setattr(krylov, "allowed_steps", lambda shape, k, *_: min(shape) // k)
    monkeypatch.setattr(krylov, "leading_triplets", watched)
    monkeypatch.setattr(krylov, "_LEAST_STEPS", 0)  # so that none is a mere trial
    return outcomes


def with_values(values, shape):
    left, right = (torch.linalg.qr(torch.randn(n, len(values)).double())[0] for n in shape)
    return (left * torch.tensor(values)) @ right.T


def check(matrix, top_k=4):
    s = specdyn.spectrum(matrix, top_k, "top")
    tolerance = 1e-12 if matrix.dtype == torch.float64 else 1e-6
    assert_is_svd(matrix, s.singular_values, s.input_vectors, s.output_vectors, tolerance)
    assert len(s.singular_values) == top_k
    scale = s.singular_values[0] or 1
    assert s.frobenius_norm / scale == pytest.approx((matrix.double() / scale).norm().item())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(240, 300), (300, 240)])
@pytest.mark.parametrize("spikes", [[], [90.0, 60], [80.0] * 9, [2000.0]])
def test_spikes_repeated_values_and_the_bulks_edge(iterated, dtype, shape, spikes):
    matrix = (torch.randn(shape) + with_values(spikes, shape)).to(dtype)
    check(matrix)
    check(matrix.T)
    assert all(iterated) and len(iterated) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(100, 120),
        lambda: torch.eye(100),
        lambda: torch.ones(100, 120),
        lambda: torch.eye(100, 120) * (torch.arange(120) < 2),
        lambda: with_values([5.0] * 20 + [1.0] * 80, (100, 120)),
        lambda: with_values(np.logspace(0, -40, 100).tolist(), (100, 120)),
        lambda: 1e30 * torch.randn(100, 120),
        lambda: 1e-30 * torch.randn(100, 120),
    ],
)
def test_degenerate_matrices_converge_or_go_the_direct_way(iterated, make, dtype):
    check(make().to(dtype))
    assert len(iterated) == 1


def test_running_out_of_steps_and_nan(iterated, monkeypatch):
    monkeypatch.setattr(krylov, "allowed_steps", lambda *_: 2)
    check(torch.randn(100, 120))
    with pytest.raises(specdyn.SpecdynError, match="NaN"):
        specdyn.spectrum(torch.full((100, 120), torch.nan), values="top")
    assert iterated == [None, None]


def test_only_large_matrices_and_few_vectors_iterate():
    assert krylov.allowed_steps((4096, 4096), 8) and not krylov.allowed_steps((4096, 4096), 500)
    assert not krylov.allowed_steps((512, 4608), 4)


@pytest.mark.parametrize("spikes", [0, 4])
def test_a_lone_matrix_gets_a_trial_that_ends_early_without_a_gap(monkeypatch, spikes):
    steps, product = [], krylov._Rows.gram_times
    monkeypatch.setattr(krylov._Rows, "gram_times", lambda *a: steps.append(1) or product(*a))
    check(torch.randn(600, 1500).addmm(torch.randn(600, spikes), torch.randn(spikes, 1500)))
    assert (
        4 <= len(steps) <= (8 if spikes else 5) < krylov.allowed_steps((600, 1500), 4, alone=True)
    )
