"""Shrinkage beside PCA projection under held-out selection, over several trials on PACS.

    python analyses/shrinkage_trials.py

The first trial is that of domain_generalization.py. The others leave out its costlier bases.
"""

from dataclasses import replace

import pandas as pd
from domain_generalization import searches, summarised
from protocol.context import Context, context_of, parser_for, run
from protocol.figures import add_legend, draw_gains, panels
from protocol.presets import PRESETS as DATASETS
from protocol.presets import Sweep
from protocol.scoring import IN_DOMAIN, METHODS, TRAIN, choices, shrinkage_choices, subject_of
from protocol.training import Search

PRESETS = {name: replace(preset, trials=3) for name, preset in DATASETS["pacs"].items()}


def scored(context: Context, job: tuple[Search, Sweep]) -> pd.DataFrame:
    search, subject = job[0], subject_of(context, *job)
    if search.trial == 0:
        sweep, shrinkages = subject.sweep(METHODS).sel({"method": ["pca"]}), subject.shrinkages()
    else:
        del subject.domains[TRAIN]  # only the layer oracle needs it
        sweep, shrinkages = subject.sweep(["pca"]), subject.shrinkages(["pca", "random"])
    tables = [choices(sweep, "held_out", name) for name in subject.shifted]
    tables += [shrinkage_choices(shrinkages, name) for name in subject.shifted]
    return pd.concat(tables).assign(sources="+".join(search.sources), trial=search.trial)


def main(argv: list[str] | None = None) -> None:
    context = context_of(__file__, parser_for(__doc__).parse_args(argv))
    preset = context.settings(PRESETS)
    pairs = [search for search in searches(context, preset) if len(search.sources) == 2]
    table = context.tables(scored, [(search, preset.sweep) for search in pairs])
    summary = summarised(table, "pacs")
    figure, (ax,) = panels("PACS, chosen on a held-out domain; ± standard error of trials", width=6)
    draw_gains(ax, summary[summary.domain != IN_DOMAIN].sort_values("domain"), "domain")
    add_legend(figure)
    context.publish(table, figure)
    context.publish(summary, part="summary")
    print(summary[summary.domain == "mean"].round(1).to_string(index=False))


if __name__ == "__main__":
    run(main)
