"""The oracle's gain against λ, the share of the remainder that a projection keeps.

    python analyses/partial_projection.py --datasets rotated_mnist pacs

It shares its models with domain_generalization.py. A choice made at λ = 0 is lucky there on the
images that made it, so where the preset leaves other images, it is scored on those too.
"""

import pandas as pd
from domain_generalization import searches
from protocol.context import Context, context_of, parser_for, run
from protocol.data import unused
from protocol.figures import COLOURS, add_legend, panels
from protocol.presets import PRESETS, Sweep
from protocol.scoring import IN_DOMAIN, METHODS, choices, over_trials, subject_of
from protocol.training import Search

import specdyn

KEEPS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
LINES = {"same": "--", "fresh": "-"}


def scored(context: Context, job: tuple[Search, Sweep]) -> pd.DataFrame:
    subject = subject_of(context, *job)
    bases = {(basis.method, basis.layer): basis for basis in subject.bases(METHODS)}
    oracles, tables = choices(subject.sweep(METHODS), "oracle"), []
    oracles = oracles[oracles.method.isin(["pca", "optimized"]) & (oracles.domain != IN_DOMAIN)]
    for row in oracles.itertuples():
        same = subject.domains[row.domain]
        images = {"same": same} | ({"fresh": fresh} if (fresh := unused(same)) else {})
        # Where the oracle is no projection, full rank stands for it.
        basis = bases[row.method, row.layer or subject.settings.layers[-1]]
        sweep = specdyn.sweep_ranks(
            subject.model, basis, images, int(row.rank) or basis.width, KEEPS
        )
        table = sweep[["accuracy", "change"]].rename(domain="images").to_dataframe().reset_index()
        tables.append(table.assign(domain=row.domain))
    return pd.concat(tables).assign(dataset=job[0].training.dataset, trial=job[0].trial)


def main(argv: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--datasets", nargs="+", choices=PRESETS, default=["rotated_mnist", "pacs"])
    context, jobs = context_of(__file__, args := parser.parse_args(argv)), []
    for dataset in args.datasets:
        preset = context.settings(PRESETS[dataset])
        plain = [search for search in searches(context, preset) if search.algorithm == "erm"]
        most = max(len(search.sources) for search in plain)
        jobs += [(search, preset.sweep) for search in plain if len(search.sources) == most]
    table = context.tables(scored, jobs)
    summary = over_trials(table, ["dataset", "method", "images", "keep"], ["change"])
    figure, axes = panels(*args.datasets, width=9 / len(args.datasets))
    for (dataset, method, images), rows in summary.groupby(["dataset", "method", "images"]):
        ax = axes[args.datasets.index(dataset)]
        style = {"color": COLOURS[method], "linestyle": LINES[images], "marker": "."}
        label = f"{method}, {images} images"
        ax.errorbar(rows.keep, rows.change, rows.change_se.fillna(0), label=label, **style)
        ax.set(xlabel="λ", ylabel="change in accuracy (points)")
    add_legend(figure)
    context.publish(table, figure)
    print(summary.set_index(list(summary.columns[:4])).change.unstack().round(1).to_string())


if __name__ == "__main__":
    run(main)
