import copy

import numpy as np
import pytest
import torch
import xarray as xr
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations

import specdyn
from specdyn import SpecdynError, compare
from tests.helpers import as_float64, drift


def moved(model):
    drift(other := copy.deepcopy(model))
    return other


def test_against_a_float64_svd(model):
    other = moved(model)
    found = compare(model, other, top_k=3).sel(layer="fc1")
    a, b = as_float64(model.fc1.weight), as_float64(other.fc1.weight)
    for side, turn in (("input", np.transpose), ("output", np.asarray)):
        spans = [np.linalg.svd(turn(matrix))[0][:, :3] for matrix in (a, b)]
        cosines = np.linalg.svd(spans[0].T @ spans[1], compute_uv=False)
        np.testing.assert_allclose(found.angle.sel(side=side), np.arccos(cosines), atol=1e-5)
    np.testing.assert_allclose(found.difference, np.linalg.svd(b - a, compute_uv=False), atol=1e-6)
    assert found.relative_change == pytest.approx(np.linalg.norm(b - a) / np.linalg.norm(a))


def test_models_files_and_steps_agree(model, tmp_path):
    first = copy.deepcopy(model)
    with specdyn.Recorder(model, tmp_path / "run", checkpoint_every=2) as recorder:
        for step in range(3):
            drift(model, 0.02 * bool(step))
            recorder.snapshot(step)
    torch.save({"model": first.state_dict()}, tmp_path / "a.pt")
    save_file(model.state_dict(), tmp_path / "b.safetensors")
    run, expected = specdyn.open_run(tmp_path / "run"), compare(first, model)
    files = tmp_path / "a.pt", str(tmp_path / "b.safetensors")
    for pair in (files, ((run, 0), run), (first, run.path)):
        xr.testing.assert_allclose(compare(*pair), expected, atol=1e-5)
    partial = compare((run, 1), run)
    assert partial.angle[:, :, 0].notnull().all() and "not kept" in partial.reason[0].item()
    with pytest.raises(SpecdynError, match="which side"):
        compare(files[0], run)


def test_a_runs_checkpoint_is_read_as_its_layers_were(tmp_path):
    computed = parametrizations.weight_norm(nn.Linear(6, 6))
    model = nn.Sequential(nn.Embedding(6, 6), nn.ConvTranspose2d(3, 4, 2), computed)
    with specdyn.Recorder(model, tmp_path) as recorder:
        recorder.snapshot()
    np.testing.assert_array_equal(compare(model, tmp_path).relative_change, [0, 0, np.nan])


def test_layers_are_paired_by_name():
    one = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 4)})
    other = nn.ModuleDict({"new": nn.Linear(4, 4), "c": nn.Linear(4, 5), "b": one.b})
    found = compare(one, other)
    assert found.attrs == {"only_in_first": ["a"], "only_in_second": ["new"], "reshaped": ["c"]}
    assert found.layer == "b" and found.relative_change == 0 and found.angle.max() < 1e-6
    with pytest.raises(SpecdynError, match="same name and shape"):
        compare(one, other, "c")


def test_zero_and_nan_layers_get_reasons(model):
    other = moved(model)
    nn.init.zeros_(model.fc1.weight)
    nn.init.constant_(other.fc2.weight, torch.nan)
    found = compare(model, other)
    assert found.angle.isnull().all() and found.difference[0].notnull().all()
    assert found.reason.values.tolist() == ["a matrix is zero", "the weights hold NaN or infinity"]
