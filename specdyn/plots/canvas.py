"""The look that all plots share, and saving them."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.animation import Animation, PillowWriter
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from specdyn._files import replacing
from specdyn.errors import SpecdynError, printable

# Okabe and Ito's colours, which stay distinct under colour blindness.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
YELLOW, SKY = "#E69F00", "#56B4E9"
GREY = "#B4B9C0"
NULL_COLOURS = {"isotropic": GREY, "momentum": GREEN, "drift": PINK, "flipped": SKY}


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
    ax.set_title(printable(": ".join(filter(None, parts))), fontsize="medium", parse_math=False)


def draw_band(ax: Axes, x: Any, y: Any, low: Any, high: Any, colour: str, label: str) -> None:
    ax.plot(x, y, ".-", color=colour, label=label)
    ax.fill_between(x, low, high, color=colour, alpha=0.16, linewidth=0)


def add_legend(ax: Axes, place: Any = "best") -> None:
    for text in ax.legend(frameon=False, fontsize="small", loc=place).get_texts():
        text.set_parse_math(False)


def add_top_legend(ax: Axes, columns: int) -> None:
    compact: dict[str, Any] = {"columnspacing": 1, "handlelength": 1, "borderaxespad": 0}
    ax.legend(frameon=False, fontsize="small", loc="upper center", ncols=columns, **compact)


def step_colours(steps: np.ndarray) -> ScalarMappable:
    return ScalarMappable(Normalize(steps.min(), steps.max()), "viridis")


def add_step_bar(ax: Any, colours: ScalarMappable, shrink: float = 1.0) -> None:
    ticks = MaxNLocator(5, integer=True)
    bar = ax.figure.colorbar(colours, ax=ax, label="step", ticks=ticks, shrink=shrink, aspect=28)
    bar.outline.set_visible(False)


def save(figure: Figure | Axes | Animation, file: str | os.PathLike[str]) -> Path:
    """Write a figure in the format of the file's suffix: by default PNG, or GIF if it moves."""
    file = Path(file).expanduser()
    if not file.suffix:
        file = file.with_suffix(".gif" if isinstance(figure, Animation) else ".png")
    with replacing(file, ValueError) as partial:
        if not isinstance(figure, Animation):
            whole: Any = figure.figure
            whole.savefig(partial, dpi=200)
        elif file.suffix.lower() in (".gif", ".png", ".webp"):
            figure.save(partial, PillowWriter(fps=8), dpi=110)
        else:
            raise ValueError("an animation is written as GIF, PNG or WebP")
    return file
