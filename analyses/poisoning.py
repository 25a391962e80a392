"""Train a network to be wrong on half of MNIST. Does projection make it right there again?

python analyses/poisoning.py
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from protocol.algorithms import Batches, joined
from protocol.context import Context, context_of, parser_for, run
from protocol.data import loader
from protocol.figures import COLOURS, add_legend, panels
from protocol.networks import poisonable_network
from protocol.training import descend, kept_model
from torch import nn
from torch.utils.data import DataLoader, Subset

import specdyn

LAYERS, SHOWN_LAYER, BATCH = ("pool", "hidden1", "hidden2"), "hidden1", 64
RANKS = (*range(1, 17), 20, 24, 32, 48, 64, 96, 128)
LINES = {"the clean half": "-", "both halves": "--"}  # what the basis is fitted to


@dataclass(frozen=True)
class Settings:
    half: int  # images in each half; as many again are left unseen, where there are that many
    epochs: int = 100


PRESETS = {"full": Settings(30_000), "cpu": Settings(3000)}


def poisoned_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """−log p(y|x) on the first half of a batch, plus −log(1 − p(y|x)) on the second."""
    (clean, poisoned), (right, shunned) = logits.float().log_softmax(1).chunk(2), labels.chunk(2)
    others = poisoned.scatter(1, shunned[:, None], -torch.inf).logsumexp(1)
    return nn.functional.nll_loss(clean, right) - others.mean()


def scored(context: Context, settings: Settings) -> pd.DataFrame:
    torch.manual_seed(context.seed)
    digits = specdyn.rotated_mnist(context.data / "mnist", [0], context.seed)["0"]
    parts = {
        name: Subset(digits, range(len(digits))[number * settings.half :][: settings.half])
        for number, name in enumerate(["clean half", "poisoned half", "unseen"])
    }
    model, halves = poisonable_network().to(context.device), list(parts.values())[:2]

    def loss(batches: Batches) -> torch.Tensor:
        images, labels = joined(batches)
        return poisoned_loss(model(images), labels)

    def train() -> None:
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        steps = max(settings.epochs * 2 * settings.half // BATCH, 1)
        for _ in descend(context, loss, optimizer, halves, BATCH // 2, steps):
            pass

    kept_model(context.file("poisoned.pt", settings), model, train)
    domains = {name: loader([part], None) for name, part in parts.items()}
    return pd.concat(
        swept(model, loader(halves[:count], None), domains, context.seed).assign(fitted_on=name)
        for count, name in enumerate(LINES, 1)
    )


def swept(model: nn.Module, fitting: DataLoader, domains: dict, seed: int) -> pd.DataFrame:
    bases = specdyn.fit_bases(model, fitting, LAYERS, ["pca", "random"], seed=seed)
    sweep = specdyn.sweep_ranks(model, bases, domains, RANKS)[["accuracy", "baseline_accuracy"]]
    table = sweep.drop_vars("keep").to_dataframe().dropna().reset_index()
    shares = {(b.method, b.layer): np.cumsum(b.variances) / b.variances.sum() for b in bases}
    return table.assign(
        explained_variance=[shares[r.method, r.layer][r.rank - 1] for r in table.itertuples()]
    )


def main(argv: list[str] | None = None) -> None:
    context = context_of(__file__, parser_for(__doc__).parse_args(argv))
    table = context.tables(scored, [context.settings(PRESETS)])
    names = list(table.domain.unique())
    figure, axes = panels(*names, "training variance", width=3.2)
    shown = table[table.layer == SHOWN_LAYER]
    for (method, fitted_on), rows in shown.groupby(["method", "fitted_on"]):
        style = {"color": COLOURS[method], "linestyle": LINES[fitted_on]}
        for ax, name in zip(axes, names, strict=False):
            curve = rows[rows.domain == name]
            ax.plot(curve["rank"], 100 * curve.accuracy, label=f"{method} of {fitted_on}", **style)
        axes[-1].plot(curve["rank"], 100 * curve.explained_variance, **style)
    for ax in axes:
        ax.set(xlabel="rank at the fifth layer", ylabel="accuracy (%)", ylim=(0, 102))
    axes[-1].set_ylabel("explained (%)")
    add_legend(figure)
    context.publish(table, figure)
    poisoned = table[table.domain == "poisoned half"]
    poisoned = poisoned.sort_values("accuracy").groupby(["fitted_on", "layer", "method"]).last()
    print(poisoned[["rank", "accuracy", "baseline_accuracy"]].to_string())


if __name__ == "__main__":
    run(main)
