"""Does projection still help at each strength of weight decay? Oracle gains on RotatedMNIST.

python analyses/weight_decay.py
"""

from dataclasses import replace
from itertools import pairwise

import pandas as pd
from protocol.context import Context, context_of, parser_for, run
from protocol.figures import add_legend, draw_gains, panels
from protocol.presets import PRESETS as DATASETS
from protocol.presets import Preset, Sweep
from protocol.scoring import IN_DOMAIN, choices, over_trials, subject_of
from protocol.training import Search

BINS = list(pairwise(range(-6, -1)))  # of log10 weight decay
METHODS = ("random", "pca", "optimized")

_FULL, _CPU = (DATASETS["rotated_mnist"][name] for name in ("full", "cpu"))
PRESETS = {
    "full": replace(_FULL, training=replace(_FULL.training, draws=15)),
    "cpu": Preset(_CPU.training, replace(_CPU.sweep, source_images=100, test_images=400), 1),
}


def scored(context: Context, job: tuple[Search, Sweep]) -> pd.DataFrame:
    table = choices(subject_of(context, *job).sweep(METHODS), "oracle")
    low, high = job[0].log_decays
    return table.assign(weight_decay=f"1e{low} to 1e{high}", trial=job[0].trial)


def main(argv: list[str] | None = None) -> None:
    context = context_of(__file__, parser_for(__doc__).parse_args(argv))
    preset = context.settings(PRESETS)
    jobs = [
        (Search(preset.training, ("0",), trial, log_decays=decays), preset.sweep)
        for trial in range(preset.trials)
        for decays in BINS
    ]
    table = context.tables(scored, jobs).dropna(axis=1, how="all")
    values = ["accuracy", "change", "luck_bound"]
    summary = over_trials(table[table.domain != IN_DOMAIN], ["weight_decay", "method"], values)
    figure, (ax,) = panels("RotatedMNIST, 15° to 75°: oracle, chosen with test labels", width=6)
    draw_gains(ax, summary, "weight_decay")
    ax.set_xlabel("weight decay")
    add_legend(figure)
    context.publish(table, figure)
    print(summary.round(1).to_string(index=False))


if __name__ == "__main__":
    run(main)
