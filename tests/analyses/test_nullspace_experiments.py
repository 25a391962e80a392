"""Each script from end to end on generated data in the real layouts, with its sizes cut down."""

import importlib
import json
import pkgutil

import numpy as np
import pandas as pd
import pytest
import torch
from timm.data import ImageNetInfo

from specdyn import SpecdynError
from tests.helpers import write_images, write_mnist

SWEEP = ["ranks=(4,)", "basis_steps=1", "fit_images=8", "source_images=4", "test_images=4"]
TRAINING = ["draws=1", "steps=1", "trials=1", "validation_images=2", "largest_batch=2", *SWEEP]
DIGITS = [*TRAINING, "layers=('block1','block4')"]
NETWORK = ["network=test_resnet", "pretrained=False", "pixels=16", "layers=('layer1',)"]
TREES = {
    "pacs": ["art_painting", "cartoon", "photo", "sketch"],
    "terra_incognita": ["location_100", "location_38", "location_43", "location_46"],
    "domain_net": ["clipart", "infograph", "painting", "quickdraw"],
}


@pytest.fixture
def run(tmp_path):
    def run(script, settings, *options, preset="cpu", part=""):
        folders = [f"--{name}={tmp_path / name}" for name in ("data", "work", "out")]
        arguments = [*folders, f"--preset={preset}", "--device=cpu", *options, "--set", *settings]
        importlib.import_module(script).main(arguments)
        name = script + part + "_full" * (preset == "full")
        assert (tmp_path / "out" / f"{name}.png").stat().st_size > 5000
        table = pd.read_csv(tmp_path / "out" / f"{name}.csv")
        assert table.filter(regex="^accuracy|^clean").stack().between(0, 1).all()
        return table

    write_mnist(tmp_path / "data" / "mnist", 120)
    return run


def test_rotated_mnist_is_seeded_resumes_and_fans_out(run, tmp_path, monkeypatch):
    def table(*options):
        settings = [*DIGITS, "draws=2", "trials=2"]
        options = ["--datasets=rotated_mnist", *options]
        return run("domain_generalization", settings, *options, part="_rotated_mnist")

    first = table()
    held_out = first[first.rule == "held_out"]
    assert set(held_out.domain) == {"in_domain", "15", "30", "60", "75"}
    assert {"none", "random", "jacobian", "pca", "low_rank", "optimized"} < set(held_out.method)
    assert (first[first.rule == "oracle"].change >= 0).all()
    pd.testing.assert_frame_equal(table("--workers=1", f"--work={tmp_path / 'other'}"), first)

    for file in [*(tmp_path / "work").glob("*.csv"), *(tmp_path / "work").glob("*.nc")]:
        file.unlink()
    monkeypatch.setattr("protocol.training._trained", None)
    pd.testing.assert_frame_equal(table(), first)
    partial = run("partial_projection", [*DIGITS, "draws=2"], "--datasets=rotated_mnist")
    assert set(partial.images) == {"same", "fresh"} and not partial[partial.keep == 1].change.any()


@pytest.mark.parametrize(
    ("dataset", "preset"), [("pacs", "cpu"), ("terra_incognita", "full"), ("domain_net", "full")]
)
def test_domain_trees(run, tmp_path, dataset, preset):
    for domain in TREES[dataset]:
        write_images(tmp_path / "data" / dataset / domain, ["axe", "hot_dog"], each=3, size=(9, 9))
        if dataset == "domain_net":
            (tmp_path / "data" / dataset / f"{domain}_test.txt").write_text(f"{domain}/axe/0.png 0")
    settings, option = [*TRAINING, *NETWORK, "classes=2"], f"--datasets={dataset}"
    table = run("domain_generalization", settings, option, preset=preset, part=f"_{dataset}")
    shifted = table[table.domain != "in_domain"]
    assert not any(row.domain in row.sources.split("+") for row in shifted.itertuples())
    pairs = shifted[(shifted.rule == "held_out") & (shifted.method == "shrinkage")]
    assert len(set(zip(pairs.held_out, pairs.domain, strict=True))) == len(pairs) == 12
    assert set(table[table.rule == "training"].method) == {"coral", "mixup", "sagnet"}
    if dataset == "pacs":
        again = run("shrinkage_trials", [*settings, "trials=2"])
        again = again[(again.method == "shrinkage") & (again.domain != "in_domain")]
        assert len(again) == 24 and list(again.accuracy[:12]) == list(pairs.accuracy)


@pytest.mark.parametrize("preset", ["cpu", "full"])
def test_imagenet_shift(run, tmp_path, preset):
    data, ids = tmp_path / "data", ImageNetInfo().label_names()
    for split in ("train", "train_sample", "val"):
        write_images(data / "imagenet" / split, ids[:4])
    renditions = pkgutil.get_data("timm.data", "_info/imagenet_r_synsets.txt").decode().split()
    write_images(data / "imagenet-r", renditions, each=1)
    for name in ("edges", "silhouettes", "cue_conflict"):
        write_images(data / "shape16" / name, ["bear", "cat"])
    groups = json.dumps({"cat": [1, 2], "bear": [3]})
    (data / "shape16" / "shape16_to_imagenet_indices.json").write_text(groups)
    table = run("imagenet_shift", [*SWEEP, *NETWORK], preset=preset)
    assert ("imagenet-r" if preset == "full" else "edges") in set(table.domain)
    assert table[(table.rule == "oracle") & (table.method == "pca")].luck_bound.notna().all()


def test_groups_average_probabilities():
    model = importlib.import_module("imagenet_shift").grouped(
        torch.nn.Identity(), {"b": [0, 2], "a": [1]}
    )
    found = model(torch.tensor([[0.1, 0.2, 0.7]]).log()).exp()
    torch.testing.assert_close(found, torch.tensor([[0.2, 0.4]]))


def test_weight_decay_is_drawn_within_each_bin(run):
    assert run("weight_decay", DIGITS, preset="full").weight_decay.nunique() == 4
    from protocol.presets import PRESETS
    from protocol.training import Search, hyperparameters

    search = Search(PRESETS["rotated_mnist"]["full"].training, ("0",), 0, log_decays=(-4, -3))
    draws = [hyperparameters(search, draw, np.random.default_rng(draw)) for draw in range(20)]
    assert all(1e-4 <= draw["weight_decay"] <= 1e-3 for draw in draws)


def test_poisoning(run):
    table = run("poisoning", ["half=32", "epochs=1"], preset="full")
    whole = table[(table.layer == "hidden1") & (table["rank"] == 64)]
    assert (whole.accuracy == whole.baseline_accuracy).all() and (
        whole.explained_variance == 1
    ).all()
    logits = torch.tensor([[0.2, 0.8], [0.3, 0.7]]).log()
    loss = importlib.import_module("poisoning").poisoned_loss(logits, torch.tensor([1, 1]))
    assert loss.item() == pytest.approx(-np.log(0.8) - np.log(1 - 0.7))


def test_adversarial(run, tmp_path, tiny_cifar):
    (tmp_path / "data" / "cifar10").symlink_to(tiny_cifar)
    settings = ["depth=10", "width=1", "epochs=1", "attacks=('apgd-ce',)", "layers=('stem',)"]
    table = run("adversarial", [*settings, *SWEEP, "test_images=10"], preset="full")
    assert (
        list(table.method) == ["none", "pca", "optimized"] and (table.adapted <= table.clean).all()
    )
    network = importlib.import_module("protocol.networks").wide_resnet(28, 10)
    assert round(sum(map(torch.numel, network.parameters())), -5) == 36_500_000  # as published


def test_the_toy(run):
    table = run("nullspace_toy", ["trials=1", "steps=200"]).pivot(index="height", columns="method")
    assert (table.accuracy.pca == table.accuracy.none[1]).all() and table.accuracy.none[10] < 0.9
    with pytest.raises(SpecdynError, match="no setting 'step'"):
        run("nullspace_toy", ["step=2"])
