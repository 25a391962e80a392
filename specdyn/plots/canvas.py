"""The look that all plots share, and saving them."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from specdyn.errors import SpecdynError

# Okabe and Ito's colours, which stay distinct under colour blindness.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
YELLOW, SKY = "#E69F00", "#56B4E9"
GREY = "#B4B9C0"


def axes_or_new(ax: Axes | None, projection: str | None = None) -> Any:
    if ax is None:
        import matplotlib.pyplot as plt  # selects a backend, so only when it is needed

        ax = plt.figure(figsize=(5, 4), layout="constrained").add_subplot(projection=projection)
    elif projection and ax.name != projection:
        raise SpecdynError(f"this plot needs axes made with projection={projection!r}")
    if ax.name == "rectilinear":
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def set_title(ax: Axes, *parts: str | None) -> None:
    # A layer's name is text, even when it holds dollar signs.
    ax.set_title(": ".join(filter(None, parts)), fontsize="medium", parse_math=False)


def draw_band(ax: Axes, x: Any, y: Any, low: Any, high: Any, colour: str, label: str) -> None:
    ax.plot(x, y, ".-", color=colour, label=label)
    ax.fill_between(x, low, high, color=colour, alpha=0.16, linewidth=0)


def add_legend(ax: Axes) -> None:
    for text in ax.legend(frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)


def step_colours(steps: np.ndarray) -> ScalarMappable:
    return ScalarMappable(Normalize(steps.min(), steps.max()), "viridis")


def add_step_bar(ax: Any, colours: ScalarMappable, shrink: float = 1.0) -> None:
    ticks = MaxNLocator(5, integer=True)
    bar = ax.figure.colorbar(colours, ax=ax, label="step", ticks=ticks, shrink=shrink, aspect=28)
    bar.outline.set_visible(False)


def save(figure: Figure | Axes, file: str | os.PathLike[str]) -> Path:
    """Write a figure, in the format of the file's suffix (PNG if it has none)."""
    file = Path(file).expanduser()
    file = file if file.suffix else file.with_suffix(".png")
    whole: Any = figure.figure
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        whole.savefig(file, dpi=200)
    except (OSError, ValueError) as error:
        raise SpecdynError(f"cannot write {file}: {error}") from error
    return file
