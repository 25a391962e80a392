"""What each command shows: a JSON document, and the same as text."""

import math
from typing import TYPE_CHECKING, Any

from specdyn.cli.james_stein import show_sweep, sweep_document
from specdyn.cli.nullspace import show_study, study_document
from specdyn.cli.output import Record, print_table, say
from specdyn.errors import listing

if TYPE_CHECKING:
    import xarray as xr

    from specdyn.demo import DemoResult
    from specdyn.recording.run import Run


def table_document(table: "xr.Dataset") -> dict[str, Any]:
    """A table's settings, and a record for each layer."""
    columns = {name: table[name].values.tolist() for name in ("layer", *table.data_vars)}
    rows = zip(*columns.values(), strict=True)
    return table.attrs | {"layers": [dict(zip(columns, row, strict=True)) for row in rows]}


def info_document(run: "Run", layers: "xr.Dataset") -> Record:
    given = {name: values.dropna("step").values for name, values in run.metrics.items()}
    return {
        "path": str(run.path),
        "steps": run.steps,
        "superseded": run.superseded,
        "checkpoint_steps": run.checkpoint_steps,
        "last_metrics": {name: v[-1].item() if len(v) else math.nan for name, v in given.items()},
        "layers": table_document(layers)["layers"],
        "aliases": {alias: name for name in run.layers for alias in run.describe(name).aliases},
        "skipped": run.skipped,
        "versions": run.versions,
    }


def show_info(info: Record) -> None:
    steps = info["steps"]
    span = f"{len(steps)}, from step {steps[0]} to {steps[-1]}" if steps else "none yet"
    hidden = f" ({info['superseded']} more were superseded)" if info["superseded"] else ""
    metrics = [f"{name} {value:.4g}" for name, value in info["last_metrics"].items()]
    say(
        f"Run: {info['path']}",
        f"Snapshots: {span}{hidden}",
        f"Weights kept at steps: {listing(info['checkpoint_steps'])}",
        f"Last metrics: {listing(metrics)}",
        "",
    )
    headings = ["layer", "kind", "out", "in", "dtype", "spectral norm", "Frobenius norm"]
    print_table(headings, [list(layer.values()) for layer in info["layers"]])
    say(*(f"Tied: {alias} is {name}" for alias, name in info["aliases"].items()))
    say(*(f"Skipped {name}: {reason}" for name, reason in info["skipped"].items()))


def spectrum_document(layers: "list[xr.Dataset]") -> Record:
    return {
        "step": layers[0].step.item(),
        "layers": [
            {
                "layer": layer.attrs["layer"],
                "frobenius_norm": layer.frobenius_norm.item(),
                "singular_values": layer.singular_values.values[0].tolist(),
            }
            for layer in layers
        ],
    }


def show_spectrum(spectra: Record, top: int) -> None:
    top = min(top, max(len(layer["singular_values"]) for layer in spectra["layers"]))
    say(f"Singular values at step {spectra['step']}")
    rows = []
    for layer in spectra["layers"]:
        values = layer["singular_values"]
        leading = (values + [math.nan] * top)[:top]
        rows.append([layer["layer"], len(values), *leading, values[-1], layer["frobenius_norm"]])
    ranks = [f"rank {rank}" for rank in range(top)]
    print_table(["layer", "stored", *ranks, "last", "Frobenius norm"], rows)


def show_spheres(table: Record) -> None:
    say(
        f"{table['kind'].capitalize()} S^{table['dim']} fitted to {table['side']} vector "
        f"{table['mode']}, against {table['walks']:,} {table['null']} random walks"
    )
    rows = []
    for layer in table["layers"]:
        walks = f"{layer['null_mean']:.3f} ± {layer['null_std']:.3f}"
        scores = (
            ["-"] * 3
            if layer["reason"]
            else [f"{layer['score']:.3f}", walks, f"{layer['p_value']:.2g}"]
        )
        counts = [layer[name] for name in ("steps", "jumps", "switches", "last_mode")]
        rows.append([layer["layer"], *scores, *counts])
    headings = ["layer", "score", "random walks", "p", "steps", "jumps", "switches", "last mode"]
    print_table(headings, rows)
    _show_gaps(table)


def explain_spheres() -> None:
    say("A small p shows that a path's steps are correlated, not that the sphere is special.")


def show_bias(table: Record) -> None:
    say("Bias PCA: shares of the variance")
    rows = [
        [
            layer["layer"],
            *(_share(layer[name]) for name in ("first", "second", "walk_first")),
            layer["steps"],
        ]
        for layer in table["layers"]
    ]
    print_table(["layer", "first", "second", "random walk's first", "steps"], rows)
    _show_gaps(table)


def demo_document(result: "DemoResult") -> Record:
    return {
        "run": str(result.run.path),
        "test_accuracy": result.run.metrics.test_accuracy.values[-1].item(),
        "spheres": list(map(table_document, result.spheres)),
        "bias": table_document(result.bias),
        "james_stein": sweep_document(result.james_stein),
        "nullspace": study_document(result.nullspace),
        "figures": list(map(str, result.figures)),
    }


def show_demo(demo: Record) -> None:
    say(f"Trained an MLP on 8×8 digits to {demo['test_accuracy']:.1%} test accuracy.")
    for table in demo["spheres"]:
        say("")
        show_spheres(table)
    explain_spheres()
    say("")
    show_bias(demo["bias"])
    say("")
    show_sweep(demo["james_stein"])
    say("", "Nullspace projection, with the test digits rotated")
    show_study(demo["nullspace"])
    say("", f"Run: {demo['run']}", f"Figures: {', '.join(demo['figures'])}")


def _share(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"


def _show_gaps(table: Record) -> None:
    for layer in table["layers"]:
        if layer["reason"]:
            say(f"{layer['layer']}: {layer['reason']}")
        elif layer["left_out"]:
            say(f"{layer['layer']}: undefined at {layer['left_out']:.0f} steps, which are left out")
