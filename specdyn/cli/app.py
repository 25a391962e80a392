"""The commands. Each parses, calls the library and prints."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import specdyn
from specdyn.cli import views
from specdyn.cli.james_stein import js
from specdyn.cli.nullspace import FolderLists, nullspace
from specdyn.cli.options import Json, Layers, Plot, RunPath, Seed, Side, Start, Stop
from specdyn.cli.output import emit, progress_bar, say
from specdyn.errors import SpecdynError, listing

app = typer.Typer(
    help=specdyn.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its boxes cut long option names short
)


class Kind(StrEnum):
    great = "great"
    small = "small"


def main() -> None:
    try:
        app(prog_name="specdyn")
    except SpecdynError as error:
        say(f"error: {error}", stderr=True)
        sys.exit(1)


@app.command()
def demo(
    out: Annotated[
        Path | None,
        Option(help="Where the run and figures go.", show_default="a new folder in demo/"),
    ] = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Train a small MLP on digits, record it, and try each analysis on it."""
    from specdyn.demo import EPOCHS, run_demo

    with progress_bar("Training", EPOCHS) as advance:
        result = run_demo(out, seed, advance)
    emit(views.demo_document(result), views.show_demo, json)


@app.command()
def info(path: RunPath, json: Json = False) -> None:
    """Show a run's steps, metrics, layers and skipped matrices."""
    run = specdyn.open_run(path)
    emit(views.info_document(run, specdyn.layer_table(run)), views.show_info, json)


@app.command()
def spectrum(
    path: RunPath,
    layers: Layers = None,
    step: Annotated[int | None, Option(help="The step to show.", show_default="last")] = None,
    top: Annotated[int, Option(min=1, help="How many leading values the table shows.")] = 4,
    plot: Plot = None,
    json: Json = False,
) -> None:
    """Show layers' singular values at a step."""
    run = specdyn.open_run(path)
    if not run.steps:
        raise SpecdynError("the run has no snapshots yet")
    step, variables = run.steps[-1] if step is None else step, ("singular_values", "frobenius_norm")
    names = run.select(layers)
    if plot:
        layer = run.read(_only(names), variables)
        specdyn.plots.save(specdyn.plots.spectrum_figure(layer, step), plot)
    document = views.spectrum_document([run.read(n, variables, step) for n in names])
    emit(document, lambda spectra: views.show_spectrum(spectra, top), json)


@app.command()
def sphere(
    path: RunPath,
    layers: Layers = None,
    dim: Annotated[int, Option(help="The sphere's dimension.")] = 2,
    kind: Annotated[Kind, Option(help="Great spheres are centred at the origin.")] = Kind.great,
    mode: Annotated[int, Option(help="The vector's rank at the first step.")] = 0,
    side: Annotated[Side, Option(help="Which side's vector.")] = Side.input,
    track: Annotated[bool, Option(help="Follow the vector through crossings.")] = True,
    start: Start = None,
    stop: Stop = None,
    walks: Annotated[int, Option(help="How many random walks make the baseline.")] = 1000,
    seed: Seed = 0,
    plot: Plot = None,
    json: Json = False,
) -> None:
    """Fit a sphere to the path of a singular vector, and compare it with random walks."""
    run = specdyn.open_run(path)
    names = run.select(layers)
    vector: dict[str, Any] = {"mode": mode, "side": side.value, "track": track}
    vector |= {"start": start, "stop": stop}
    shape: dict[str, Any] = {"dim": dim, "kind": kind.value}
    with progress_bar("Random walks", walks * (len(names) + bool(plot))) as advance:
        null: dict[str, Any] = {"walks": walks, "seed": seed, "progress": advance}
        if plot:
            trajectory = run.trajectory(_only(names), **vector)
            fit = specdyn.fit_sphere(trajectory, **shape)
            baseline = specdyn.random_walk_baseline(trajectory, **shape, **null)
            specdyn.plots.save(specdyn.plots.sphere_figure(fit, baseline), plot)
        table = specdyn.sphere_table(run, names, **shape, **vector, **null)
    emit(views.table_document(table), views.show_spheres, json)
    if not json:
        views.explain_spheres()


@app.command()
def bias(
    path: RunPath,
    layers: Layers = None,
    start: Start = None,
    stop: Stop = None,
    plot: Plot = None,
    json: Json = False,
) -> None:
    """Show how much of each bias's motion lies along its first principal components."""
    run = specdyn.open_run(path)
    table = specdyn.bias_table(run, layers, start=start, stop=stop)
    if plot:
        biases = run.read(_only(table.layer.values.tolist()), ("bias",)).bias
        pca = specdyn.trajectory_pca(biases.sel(step=slice(start, stop)))
        specdyn.plots.save(specdyn.plots.bias_figure(pca), plot)
    emit(views.table_document(table), views.show_bias, json)


app.command()(js)
app.command(cls=FolderLists)(nullspace)


def _only(names: list[str]) -> str:
    if len(names) > 1:
        raise SpecdynError(f"--plot draws one layer; choose with --layer from {listing(names)}")
    return names[0]
