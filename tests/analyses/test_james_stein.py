import importlib
import sys

import pandas as pd
import pytest
from torch import nn

from tests.helpers import image_model, write_images


def network():
    model = nn.Sequential(image_model(6), nn.ReLU())
    model.fc = nn.Linear(6, 3)
    return model


def test_the_script_runs_on_tiny_data_sets_and_resumes(tiny_cifar, tmp_path, monkeypatch):
    script = importlib.import_module("james_stein")
    monkeypatch.setattr(script, "RUNS", ["16-12-seed0"])
    monkeypatch.setattr(script.prior_study, "WIDTHS", "16-12")
    monkeypatch.setattr(script.prior_study, "CONDITIONS", ["noisy-labels"])
    monkeypatch.setitem(sys.modules, "tiny", type("tiny", (), {"network": network}))
    options = {"imagenet": write_images(tmp_path / "images", "abc"), "cifar": tiny_cifar}
    options |= {"runs": tmp_path / "runs", "results": tmp_path, "models": "tiny:network"}
    options |= {"largest-q": 3, "epochs": 1, "seeds": 2, "rounds": 32}
    script.main(arguments := [f"--{name}={value}" for name, value in options.items()])

    def table(name):
        return pd.read_csv(tmp_path / f"james_stein_{name}.csv")

    assert [len(table(name)) for name in ("imagenet", "cifar", "cifar_best")] == [38, 48, 12]
    priors = table("priors").set_index("prior")
    assert len(priors) == 48 and priors.notna().all(axis=None)
    assert not priors.loc["grand mean", "top1_over_mean"].any()
    assert (priors.loc["final vectors", "input_angle_change"] < 1e-3).all()

    written = table("cifar")
    monkeypatch.setattr("specdyn.sweep_edits", pytest.fail, raising=False)
    script.main(arguments)
    assert table("cifar").equals(written)
