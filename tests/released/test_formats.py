"""Files that a release wrote open whole. Never rewrite them: a new format gets a new folder.

`format_1` holds a run of `model_at` with resumed and NaN steps, two bases of `IMAGES`, and what
`specdyn js --json` and `specdyn nullspace --json` printed.
"""

import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import specdyn
from tests.helpers import as_float64, assert_is_svd, assert_same_state

FOLDER = Path(__file__).with_name("format_1")


def wave(shape, phase):
    """Numbers that no library's generator decides, and that every machine rounds alike."""
    counts = torch.arange(int(np.prod(shape))) + phase
    return ((counts**3 % 101 - 50) / 64).view(shape)


IMAGES = wave((12, 3, 2, 2), 7)


def model_at(step):
    parts = OrderedDict(conv=nn.Conv2d(3, 4, 1), mix=nn.Conv2d(4, 2, 1, bias=False))
    model = nn.Sequential(OrderedDict(parts, flat=nn.Flatten(), tête=nn.Linear(8, 3)))
    for number, parameter in enumerate(model.parameters()):
        parameter.data = wave(parameter.shape, step + 13 * number)
    return model


def test_the_run_holds_every_number_that_was_recorded():
    run = specdyn.open_run(FOLDER / "run")
    assert (run.layers, run.steps, run.superseded) == (["conv", "mix", "tête"], [0, 10, 15, 30], 1)
    np.testing.assert_array_equal(run.metrics.loss, [1, 11, 16, 31])
    np.testing.assert_array_equal(run.metrics.late, [np.nan, np.nan, 2, 2])
    for step in run.steps:
        for name in run.layers:
            module, found = model_at(step).get_submodule(name), run.spectrum(name, step)
            if (name, step) == ("mix", 15):
                assert not found.is_finite
                continue
            weight, bias = module.weight.flatten(1), run[name].bias.sel(step=step)
            assert_is_svd(weight, found.singular_values, found.input_vectors, found.output_vectors)
            assert found.frobenius_norm == pytest.approx(np.linalg.norm(as_float64(weight)))
            np.testing.assert_array_equal(
                bias, np.nan if name == "mix" else as_float64(module.bias)
            )
    assert run.checkpoint_steps == [0, 30]
    for step in run.checkpoint_steps:
        assert_same_state(run.load_weights(model_at(1), step), model_at(step))


def test_the_run_can_be_resumed(tmp_path):
    path = shutil.copytree(FOLDER / "run", tmp_path / "run")
    with specdyn.Recorder(model_at(40), path, top_k=2, resume=True) as recorder:
        recorder.snapshot(40)
    assert specdyn.open_run(path).steps == [0, 10, 15, 30, 40]


@pytest.mark.parametrize(("method", "consumers"), [("pca", ()), ("low_rank", ("mix",))])
def test_a_basis_projects_as_a_new_one_does(method, consumers):
    model, old = model_at(30), specdyn.load_basis(FOLDER / f"{method}.safetensors")
    assert (old.layer, old.method, old.consumers) == ("conv", method, consumers)
    features = as_float64(model.conv(IMAGES))
    np.testing.assert_allclose(old.mean, features.mean(axis=0), atol=1e-6)
    along = np.einsum("nchw,ck->nhwk", features - old.mean, old.vectors)
    np.testing.assert_allclose(old.variances, np.square(along).mean(axis=(0, 1, 2)), atol=1e-6)
    new = specdyn.fit_basis(model, "conv", [IMAGES], method)
    torch.testing.assert_close(*(specdyn.export_projected(model, b, 1)(IMAGES) for b in (old, new)))


def test_results_attach_to_a_report(tmp_path):
    results = {name: FOLDER / f"{name}.json" for name in ("james_stein", "nullspace")}
    run = specdyn.open_run(FOLDER / "run")
    report = specdyn.write_report(run, tmp_path / "a.html", "tête", walks=9, **results)
    titles = [line.partition(". ")[0] for line in report.summary[-2:]]
    assert titles == ["James–Stein correction", "Nullspace projection"]
