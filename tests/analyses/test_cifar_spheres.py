import importlib

import pandas as pd
import torch
from torch.utils.data import TensorDataset

import specdyn


def test_the_script_runs_on_a_tiny_data_set(tiny_cifar, tmp_path):
    folders = ["--data", tiny_cifar, "--runs", tmp_path / "runs", "--results", tmp_path]
    importlib.import_module("cifar_spheres").main([*map(str, folders), "--epochs=6", "--walks=9"])
    spheres, bias = (pd.read_csv(tmp_path / f"cifar_{name}.csv") for name in ("spheres", "bias"))
    assert (len(spheres), len(bias)) == (64, 12) and (tmp_path / "cifar_spheres.png").exists()
    assert spheres[["score", "null_mean", "p_value"]].notna().all(axis=None)


def test_interrupted_training_ends_as_unbroken_training_does(tmp_path):
    train, name = importlib.import_module("cifar_mlp").train, "512-512-seed0"
    data = TensorDataset(torch.rand(300, 3, 32, 32), torch.randint(10, (300,)))
    for folder, epochs in (("broken", 1), ("broken", 3), ("whole", 3)):
        train(name, tmp_path / folder, data, data, epochs)
    broken, whole = (specdyn.open_run(tmp_path / folder / name) for folder in ("broken", "whole"))
    assert broken["output"].identical(whole["output"]) and broken.steps == [0, 1, 2, 3]
