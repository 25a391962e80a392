"""An MLP learns two moons at height 1. At height 10 its boundary moves; projection puts it back.

python analyses/nullspace_toy.py
"""

from dataclasses import dataclass

import pandas as pd
import torch
from matplotlib.figure import Figure
from protocol.context import Context, context_of, parser_for, run
from protocol.figures import COLOURS
from protocol.training import kept_model
from sklearn.datasets import make_moons
from torch import nn

import specdyn

TRAINING_HEIGHT, TEST_HEIGHT = 1, 10


@dataclass(frozen=True)
class Settings:
    points: int = 400
    steps: int = 1000
    trials: int = 5


PRESETS = {"full": Settings(), "cpu": Settings()}


def lifted(points: torch.Tensor, height: float) -> torch.Tensor:
    return nn.functional.pad(points, (0, 1), value=height)


def moons(settings: Settings, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    points, labels = make_moons(settings.points, noise=0.1, random_state=seed)
    return torch.tensor(points).float(), torch.tensor(labels)


def networks(context: Context, settings: Settings, trial: int) -> dict[str, nn.Module]:
    """The trained MLP, and the same with its input projected on the plane that training filled."""
    torch.manual_seed(seed := context.seed_for(trial))
    points, labels = moons(settings, seed)
    inputs = lifted(points, TRAINING_HEIGHT)
    hidden = [part for size in (3, 32, 32) for part in (nn.Linear(size, 32), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(32, 2))

    def train() -> None:
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(settings.steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    kept_model(context.file("toy.pt", settings, trial), model, train)
    basis = specdyn.fit_basis(model, "input", [inputs])
    return {"none": model, "pca": specdyn.export_projected(model, basis, rank=2)}


def scored(context: Context, job: tuple[Settings, int]) -> pd.DataFrame:
    points, labels = moons(job[0], context.seed_for("test"))
    rows = [
        (
            job[1],
            method,
            height,
            float(specdyn.evaluate(model, [(lifted(points, height), labels)]).top1),
        )
        for method, model in networks(context, *job).items()
        for height in range(TRAINING_HEIGHT, TEST_HEIGHT + 1)
    ]
    return pd.DataFrame(rows, columns=["trial", "method", "height", "accuracy"])


@torch.no_grad()
def picture(context: Context, settings: Settings) -> Figure:
    points, labels = moons(settings, context.seed_for("test"))
    axes = torch.linspace(-1.6, 2.6, 160), torch.linspace(-1.1, 1.6, 160)
    grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1)
    figure, colours = Figure((9, 4.6), layout="constrained"), [COLOURS["pca"], COLOURS["optimized"]]
    titles = {"none": "as trained", "pca": "with the input projected"}
    for number, (method, model) in enumerate(networks(context, settings, 0).items(), 1):
        ax = figure.add_subplot(1, 2, number, projection="3d", computed_zorder=False)
        for height in (TRAINING_HEIGHT, TEST_HEIGHT):
            logits = model(lifted(grid.flatten(0, 1), height))
            margin = (logits[:, 1] - logits[:, 0]).view(grid.shape[:2]).tanh()
            ax.contourf(
                *grid.unbind(-1), margin, [-2, 0, 2], offset=height, colors=colours, alpha=0.3
            )
            shades = [colours[label] for label in labels]
            ax.scatter(*points.T, height, c=shades, s=4, depthshade=False)
        ax.set(title=titles[method], zlim=(TRAINING_HEIGHT, TEST_HEIGHT), xticks=[], yticks=[])
        ax.set_zticks([TRAINING_HEIGHT, TEST_HEIGHT], ["1: training", "10: test"], ha="left")
        ax.view_init(22, -70)
        ax.set_box_aspect((1.2, 1, 1), zoom=0.95)
    return figure


def main(argv: list[str] | None = None) -> None:
    context = context_of(__file__, parser_for(__doc__).parse_args(argv))
    settings = context.settings(PRESETS)
    table = context.tables(scored, [(settings, trial) for trial in range(settings.trials)])
    context.publish(table, picture(context, settings))
    print(table.pivot_table("accuracy", "method", "height").round(3).to_string())


if __name__ == "__main__":
    run(main)
