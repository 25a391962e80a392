"""Record what training does to each layer's spectrum, and test whether it is real."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from specdyn.errors import (
    SpecdynError,
    SpecdynWarning,
    StoreError,
    UndefinedFitError,
    UnknownLayerError,
)

__version__ = "0.1.0"

if TYPE_CHECKING:
    from specdyn import plots as plots
    from specdyn.evaluation.cifar import load_cifar10 as load_cifar10
    from specdyn.recording.recorder import Recorder as Recorder
    from specdyn.recording.run import Run as Run
    from specdyn.recording.run import open_run as open_run
    from specdyn.spectra.decompose import spectrum as spectrum
    from specdyn.spectra.result import Spectrum as Spectrum
    from specdyn.summaries import bias_table as bias_table
    from specdyn.summaries import layer_table as layer_table
    from specdyn.summaries import sphere_table as sphere_table
    from specdyn.trajectories.labelled import fit_sphere as fit_sphere
    from specdyn.trajectories.labelled import random_walk_baseline as random_walk_baseline
    from specdyn.trajectories.labelled import trajectory_pca as trajectory_pca

# Each name is imported on first use, so that `import specdyn` loads no heavy library.
_HOMES = {
    "Recorder": "recording.recorder",
    "Run": "recording.run",
    "Spectrum": "spectra.result",
    "bias_table": "summaries",
    "fit_sphere": "trajectories.labelled",
    "layer_table": "summaries",
    "load_cifar10": "evaluation.cifar",
    "open_run": "recording.run",
    "random_walk_baseline": "trajectories.labelled",
    "spectrum": "spectra.decompose",
    "sphere_table": "summaries",
    "trajectory_pca": "trajectories.labelled",
}

__all__ = [
    "SpecdynError",
    "SpecdynWarning",
    "StoreError",
    "UndefinedFitError",
    "UnknownLayerError",
    "plots",
]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("specdyn.plots")
    if name in _HOMES:
        return getattr(import_module(f"specdyn.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'specdyn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
