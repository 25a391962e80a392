"""Tables, JSON and progress for the terminal. Users' names are never read as markup or escapes."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

Record = Mapping[str, Any]

_UNLIMITED_WIDTH = 10_000


def say(*lines: str, stderr: bool = False) -> None:
    console = Console(stderr=stderr, soft_wrap=True)
    for line in lines:
        console.print(_text(line))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text goes left and numbers right. Nothing is ever cut short."""
    rows = list(rows)
    is_text = [any(isinstance(row[i], str) for row in rows) for i in range(len(headings))]
    columns = [
        Column(_text(heading), justify="left" if left else "right")
        for heading, left in zip(headings, is_text, strict=True)
    ]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for row in rows:
        table.add_row(*(_text(_cell(value)) for value in row))
    Console(width=_UNLIMITED_WIDTH).print(table)


def interval(row: Record, name: str, scale: float, digits: int) -> str:
    """A change with the ends of its interval, which the row holds as `_low` and `_high`."""
    change, low, high = (f"{scale * row[name + end]:+z.{digits}f}" for end in ("", "_low", "_high"))
    return f"{change} [{low}, {high}]"


def emit(document: Record, show: Callable[[Record], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(_strict(document), indent=2))
    else:
        show(document)


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[float], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(description, total=total)
        yield lambda done: progress.advance(task, done)


def _text(text: str) -> Text:
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.5g}"
    return str(value)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
