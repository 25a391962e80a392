"""Does projection undo AutoAttack on CIFAR-10, and does it withstand an attack made against it?

python analyses/adversarial.py
"""

from dataclasses import dataclass

import pandas as pd
import torch
from protocol.algorithms import Batches, joined
from protocol.context import Context, context_of, parser_for, run
from protocol.data import loader
from protocol.figures import COLOURS, add_legend, panels
from protocol.networks import wide_resnet
from protocol.presets import Sweep
from protocol.scoring import Subject
from protocol.training import descend, kept_model, kept_tensors
from pyautoattack import AutoAttack
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import specdyn

BATCH, RADIUS = 128, 8 / 255
METHODS = ("pca", "optimized")
LAYERS = ("stem", "stage1", "stage2", "stage3")
COLUMNS = {"clean": "clean", "attacked": "attack on the unprojected", "adapted": "attack on itself"}


@dataclass(frozen=True)
class Network:
    depth: int
    width: int
    epochs: int


@dataclass(frozen=True)
class Settings:
    network: Network
    sweep: Sweep
    attacks: tuple[str, ...] = ("apgd-ce", "apgd-t", "fab-t", "square")  # the standard version


PRESETS = {
    "full": Settings(Network(28, 10, 200), Sweep(LAYERS)),
    "cpu": Settings(
        Network(10, 1, 8), Sweep(LAYERS, (*range(1, 16), 24, 32, 48), 200, 5000, None, 500)
    ),
}


def augmented(images: torch.Tensor) -> torch.Tensor:
    """Each image flipped at random, and moved by up to four pixels."""
    count = len(images)
    moves = nn.functional.pad(images, [4] * 4).unfold(2, 32, 1).unfold(3, 32, 1)
    moved = moves[torch.arange(count), :, *torch.randint(9, (2, count))]
    flips = torch.rand(count, 1, 1, 1, device=images.device) < 0.5
    return moved.where(flips, moved.flip(3)).contiguous(memory_format=torch.channels_last)


def trained(context: Context, network: Network, data: TensorDataset) -> nn.Module:
    torch.manual_seed(context.seed)
    model = wide_resnet(network.depth, network.width).to(context.device)

    def loss(batches: Batches) -> torch.Tensor:
        images, labels = joined(batches)
        return nn.functional.cross_entropy(model(augmented(images)), labels)

    def train() -> None:
        steps = max(network.epochs * len(data) // BATCH, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in descend(context, loss, optimizer, [data], BATCH, steps):
            schedule.step()

    return kept_model(context.file("wide_resnet.pt", network), model, train).requires_grad_(False)


def attacked(
    context: Context, settings: Settings, target: str, model: nn.Module, clean: DataLoader
) -> DataLoader:
    images, labels = (torch.cat(parts) for parts in zip(*clean, strict=True))
    attack = AutoAttack(model, eps=RADIUS, norm="Linf", seed=context.seed, device=context.device)
    attack.attacks_to_run = list(settings.attacks)
    file = context.file("attacked.pt", settings, target)
    found = kept_tensors(file, lambda: attack.run_standard_evaluation(images, labels)[0])
    return loader([TensorDataset(found, labels)], None)


def scored(context: Context, job: tuple[Settings, str]) -> pd.DataFrame:
    """A row for each layer's oracle rank. Those at layer 0 and the best of all are attacked."""
    settings, method = job
    train, test = (specdyn.load_cifar10(context.data / "cifar10", s) for s in ("train", "test"))
    model = trained(context, settings.network, train)
    clean = loader([test], settings.sweep.test_images, context.seed)
    domains = {"clean": clean, "attacked": attacked(context, settings, "none", model, clean)}
    fitting = loader([train], settings.sweep.fit_images, context.seed)
    subject = Subject(context, settings, model, fitting, domains, settings.sweep)
    sweep = subject.sweep([method]).isel(method=0)
    plain = sweep.baseline_accuracy.to_series().to_dict()
    rows = [{"method": "none", **plain, "adapted": plain["attacked"]}]
    recovered = sweep.accuracy.sel(domain="attacked")
    for basis in subject.bases([method]):
        rank = int(recovered.sel(layer=basis.layer).idxmax())
        scores = sweep.accuracy.sel(layer=basis.layer, rank=rank).to_series().to_dict()
        if basis.layer == LAYERS[0] or scores["attacked"] == recovered.max():
            target = specdyn.export_projected(model, basis, rank)
            adapted = attacked(context, settings, f"{method} {basis.layer}", target, clean)
            scores["adapted"] = float(specdyn.evaluate(target, adapted).top1)
        rows.append({"method": method, "layer": basis.layer, "rank": rank} | scores)
    return pd.DataFrame(rows, columns=["method", "layer", "rank", *COLUMNS])


def main(argv: list[str] | None = None) -> None:
    context = context_of(__file__, parser_for(__doc__).parse_args(argv))
    settings = context.settings(PRESETS)
    table = context.tables(scored, [(settings, method) for method in METHODS]).drop_duplicates()
    figure, (ax,) = panels("Projection at layer 0, at the rank that test labels choose", width=6)
    for number, row in enumerate(
        table[table.layer.isna() | (table.layer == LAYERS[0])].itertuples()
    ):
        places, style = pd.RangeIndex(3) + 0.27 * (number - 1), {"color": COLOURS[row.method]}
        heights = [100 * getattr(row, name) for name in COLUMNS]
        ax.bar_label(ax.bar(places, heights, 0.27, label=row.method, **style), fmt="%.1f")
    ax.set_xticks(range(3), COLUMNS.values())
    ax.set(ylabel="accuracy (%)", ylim=(0, 100))
    add_legend(figure)
    context.publish(table, figure)
    print(table.to_string(index=False))


if __name__ == "__main__":
    run(main)
