"""Train a small MLP on scikit-learn's digits, record it, and try each analysis on it."""

import os
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
import xarray as xr
from sklearn.datasets import load_digits
from torch import nn

from specdyn import plots
from specdyn._checks import whole_number
from specdyn.editing.sweep import sweep_james_stein
from specdyn.errors import StoreError
from specdyn.evaluation.domains import rotated
from specdyn.nullspace.fitting import fit_bases
from specdyn.nullspace.study import Study, run_study
from specdyn.recording.recorder import Recorder
from specdyn.recording.run import Run, open_run
from specdyn.report.page import write_report
from specdyn.summaries import bias_table, sphere_table
from specdyn.trajectories.baselines import random_walk_baseline
from specdyn.trajectories.labelled import fit_sphere, trajectory_pca

EPOCHS = 60
_BATCH = 64
_TEST_IMAGES = 360
_QS = (0, 1, 2, 4, 8)

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class DemoResult:
    run: Run
    spheres: list[xr.Dataset]
    bias: xr.Dataset
    figures: list[Path]
    james_stein: xr.Dataset
    nullspace: Study
    report: Path


def digits_mlp() -> nn.Module:
    layers = OrderedDict[str, nn.Module](fc1=nn.Linear(64, 128), relu1=nn.ReLU())
    layers.update(fc2=nn.Linear(128, 64), relu2=nn.ReLU(), fc3=nn.Linear(64, 10))
    return nn.Sequential(layers)


def run_demo(
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: Callable[[int], object] | None = None,
) -> DemoResult:
    """Record into `out/run`, with figures and a report beside it. `progress` gets 1 an epoch.

    By default `out` is the first of demo/1, demo/2, ... that does not exist yet.
    """
    numbered = (Path("demo", str(number)) for number in count(1))
    folder = Path(out or next(path for path in numbered if not path.exists())).expanduser()
    if (folder / "run").exists():
        raise StoreError(f"{folder / 'run'} already exists; remove it or choose another folder")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(whole_number("seed", seed, 0))
        model, train_batch, test_batch = _train(folder / "run", progress)
    run = open_run(folder / "run")

    layer, path = run["fc1"], run.trajectory("fc1")
    figures = {"spectrum": plots.spectrum_figure(layer)}
    for name, dim in (("sphere", 2), ("circle", 1)):
        baseline = random_walk_baseline(path, dim, null="all", seed=seed)
        figures[name] = plots.sphere_figure(fit_sphere(path, dim), baseline)
    figures["bias"] = plots.bias_figure(trajectory_pca(layer.bias))
    sweep = sweep_james_stein(model, [test_batch], q=_QS, controls=True, seed=seed)
    figures["james_stein"] = plots.james_stein_figure(sweep)
    study = _project(model, train_batch, test_batch, seed)
    choice = study.selections["held_out"]
    figures["nullspace"] = plots.nullspace_figure(study.sweep, study.occupancy, choice)
    files = [plots.save(figure, folder / f"{name}.png") for name, figure in figures.items()]
    spheres = [sphere_table(run, dim=dim, seed=seed) for dim in (2, 1)]
    report = write_report(
        run, folder / "report.html", james_stein=sweep, nullspace=study, seed=seed
    )
    return DemoResult(run, spheres, bias_table(run, seed=seed), files, sweep, study, report.file)


def _project(model: nn.Module, train: Batch, test: Batch, seed: int) -> Study:
    """Choose a projection on half of the test digits at one angle, and try it on the others."""

    def turned(part: slice, degrees: int) -> list[Batch]:
        return [(rotated(test[0][part].view(-1, 1, 8, 8), degrees).flatten(1), test[1][part])]

    half = _TEST_IMAGES // 2
    domains = {"train": [train], "upright": [test]}
    domains |= {"15°": turned(slice(half), 15), "25°": turned(slice(half, None), 25)}
    methods = ["pca", "jacobian", "random"]
    bases = fit_bases(model, [train], ["input", "relu1", "relu2"], methods, seed=seed)
    return run_study(model, bases, domains, ["15°"], "train", "upright")


def _train(path: Path, progress: Callable[[int], object] | None) -> tuple[nn.Module, Batch, Batch]:
    """The trained model, with its training and test images."""
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(classes).long()
    test, train = torch.randperm(len(images)).tensor_split([_TEST_IMAGES])
    model = digits_mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    batches = len(train) // _BATCH

    @torch.no_grad()
    def metrics() -> dict[str, torch.Tensor]:
        logits = model(images)
        return {
            "loss": nn.functional.cross_entropy(logits[train], labels[train]),
            "test_accuracy": (logits[test].argmax(dim=1) == labels[test]).double().mean(),
        }

    with Recorder(model, path, checkpoint_every=20 * batches) as recorder:
        recorder.snapshot(0, metrics())
        for epoch in range(1, EPOCHS + 1):
            for batch in train[torch.randperm(len(train))].split(_BATCH)[:batches]:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
            recorder.snapshot(epoch * batches, metrics())
            if progress:
                progress(1)
    return model, (images[train], labels[train]), (images[test], labels[test])
