"""The options that every script takes, and what follows from them: files, seeds and workers."""

import argparse
import ast
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch
from matplotlib.figure import Figure
from resumable import kept

import specdyn

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Context:
    script: str
    preset: str
    data: Path
    work: Path
    out: Path
    device: str
    bfloat16: bool
    seed: int
    workers: int
    scheduler: str | None
    changes: list[tuple[str, Any]]

    def settings(self, presets: dict[str, Settings]) -> Settings:
        """The chosen preset, with the changes of --set."""
        unused = dict(self.changes)

        def changed(settings: Any) -> Any:
            values = {field.name: getattr(settings, field.name) for field in fields(settings)}
            return replace(
                settings,
                **{
                    name: changed(value) if is_dataclass(value) else unused.pop(name, value)
                    for name, value in values.items()
                },
            )

        result = changed(presets[self.preset])
        if unused:
            raise specdyn.SpecdynError(f"there is no setting {next(iter(unused))!r} in {result}")
        return result

    def seed_for(self, *purpose: object) -> int:
        return int(_digest(self.seed, *purpose), 16) % 2**31

    def file(self, name: str, *settings: object) -> Path:
        """Named after all that its contents depend on, so that other settings never reuse it."""
        self.work.mkdir(parents=True, exist_ok=True)
        key = _digest(self.seed, self.bfloat16, self.data.resolve(), *settings)
        return self.work / f"{key}-{name}"

    def tables(self, compute: Callable[..., pd.DataFrame], jobs: Iterable[Any]) -> pd.DataFrame:
        """`compute(context, job)` for each job that has not finished before, joined."""
        run = partial(_kept_table, self, compute)
        if not (self.workers or self.scheduler):
            return pd.concat(map(run, jobs), ignore_index=True)
        from distributed import Client

        local = {"n_workers": self.workers, "threads_per_worker": 1, "dashboard_address": None}
        with Client(self.scheduler) if self.scheduler else Client(**local) as client:
            return pd.concat(client.gather(client.map(run, list(jobs))), ignore_index=True)

    def publish(self, table: pd.DataFrame, figure: Figure | None = None, part: str = "") -> None:
        name = "_".join(filter(None, [self.script, part, self.preset == "full" and "full"]))
        self.out.mkdir(parents=True, exist_ok=True)
        table.to_csv(self.out / f"{name}.csv", index=False, float_format="%.5g")
        if figure:
            specdyn.plots.save(figure, self.out / f"{name}.png")
        print(f"wrote {self.out / name}.csv")


def parser_for(doc: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.split("\n\n")[0])
    add = parser.add_argument
    add("--preset", choices=["cpu", "full"], default="cpu")
    add("--data", type=Path, default="data", help="the folder of data sets")
    add("--work", type=Path, default="runs/nullspace", help="where finished parts are kept")
    add("--out", type=Path, default="data/results")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--bfloat16", action="store_true", help="train in mixed precision; scoring stays float32")
    add("--seed", type=int, default=0)
    add("--workers", type=int, default=0, help="start a local Dask cluster of this size")
    add("--scheduler", help="the address of a Dask cluster, with one thread a worker")
    add("--set", type=_change, nargs="+", default=[], dest="changes", metavar="SETTING=VALUE")
    return parser


def context_of(script: str, args: argparse.Namespace) -> Context:
    options = {field.name: getattr(args, field.name) for field in fields(Context)[1:]}
    return Context(Path(script).stem, **options)


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except specdyn.SpecdynError as error:
        raise SystemExit(f"error: {error}") from None


def _change(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _kept_table(context: Context, compute: Callable[..., pd.DataFrame], job: Any) -> pd.DataFrame:
    file = context.file(f"{context.script}-{compute.__name__}.csv", job)
    return kept(file, partial(compute, context, job))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
