"""Sizes past a stated limit are refused before anything of that size is allocated."""

import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

import specdyn
from specdyn import SpecdynError
from tests.helpers import image_model, write_images

HUGE = 10**12
PATH = np.random.default_rng(0).random((9, 5))
LONG_PATH = np.broadcast_to(PATH[:, None], (9, 1200, 5)).reshape(-1, 5)


def holding(rows, columns):
    """A model whose weight takes no memory."""
    model = nn.Linear(8, 8, bias=False)
    model.weight = nn.Parameter(torch.ones(1, 1).expand(rows, columns))
    return model


def data():
    return [(torch.randn(9, 12), torch.zeros(9))]


def sweep(model, *settings):
    return specdyn.sweep_ranks(
        model, specdyn.fit_basis(model, "act", data()), {"a": data()}, *settings
    )


def wide_sweep():
    model, batch = nn.Sequential(nn.Linear(2, 128), nn.Linear(128, 2)), torch.randn(5, 2)
    basis = specdyn.fit_basis(model, "0", [batch])
    specdyn.sweep_ranks(model, basis, {"a": []}, range(1, 129), np.linspace(0, 1, 9000))


CASES = {
    "walks": lambda *_: specdyn.random_walk_baseline(PATH, walks=HUGE),
    "flips": lambda *_: specdyn.sign_flip_baseline(PATH, flips=HUGE),
    "report": lambda _, run, tmp: specdyn.write_report(run, tmp / "a.html", walks=HUGE),
    "steps of a fit": lambda *_: specdyn.fit_sphere(LONG_PATH),
    "steps of a map": lambda *_: specdyn.plots.plot_overlap(LONG_PATH),
    "sphere": lambda *_: specdyn.fit_sphere(PATH, dim=HUGE),
    "projection": lambda *_: specdyn.johnson_lindenstrauss(PATH, dim=HUGE),
    "frames": lambda *_: specdyn.plots.animate_spectrum(xr.Dataset({"step": range(20_000)}), HUGE),
    "tensor": lambda *_: specdyn.spectrum(holding(10**5, 10**5).weight),
    "array": lambda *_: specdyn.spectrum(np.broadcast_to(1.0, (10**5, 10**5))),
    "long side": lambda *_: specdyn.spectrum(holding(2, HUGE).weight),
    "recorded matrix": lambda _, __, tmp: specdyn.Recorder(holding(10**5, 10**5), tmp / "run"),
    "measured matrix": lambda *_: specdyn.spectral_metrics(holding(10**5, 10**5)),
    "stored q": lambda _, run, __: specdyn.james_stein_vectors(run["fc1"], q=HUGE),
    "values of q": lambda model, *_: specdyn.sweep_james_stein(model, data(), q=range(HUGE)),
    "sum of q": lambda *_: specdyn.sweep_james_stein(holding(4096, 4096), [], q=range(4000)),
    "ranks": lambda model, *_: sweep(model, range(1, HUGE)),
    "rank": lambda model, *_: sweep(model, HUGE),
    "ranks and keeps": lambda *_: wide_sweep(),
    "channels": lambda *_: specdyn.fit_basis(
        nn.Sequential(nn.Linear(1, 20_000), nn.Linear(20_000, 2)), "0", [torch.ones(2, 1)]
    ),
    "optimising": lambda model, *_: specdyn.fit_basis(
        model, "act", data(), "optimized", steps=HUGE
    ),
    "grid": lambda *_: specdyn.sweep_grid(dict, {"a": range(9000), "b": range(9000)}),
    "workers": lambda _, __, tmp: specdyn.load_images(
        write_images(tmp, "abc"), image_model(), workers=HUGE
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_refused_before_allocating(case, model, recorded, tmp_path):
    with suppress(SpecdynError):  # imports are not measured
        CASES[case](model, recorded, tmp_path)
    tracemalloc.start()
    try:
        with pytest.raises(SpecdynError, match=r"at most|1 to 10,000|too few steps"):
            CASES[case](model, recorded, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert not (tmp_path / "run").exists()
