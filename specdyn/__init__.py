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
    from specdyn.editing import priors as priors
    from specdyn.editing.apply import edited as edited
    from specdyn.editing.apply import save_edited as save_edited
    from specdyn.editing.edits import GavishDonoho as GavishDonoho
    from specdyn.editing.edits import JamesStein as JamesStein
    from specdyn.editing.edits import RandomVectors as RandomVectors
    from specdyn.editing.edits import RemoveTop as RemoveTop
    from specdyn.editing.edits import Truncate as Truncate
    from specdyn.editing.stored import james_stein_vectors as james_stein_vectors
    from specdyn.editing.sweep import sweep_edits as sweep_edits
    from specdyn.editing.sweep import sweep_james_stein as sweep_james_stein
    from specdyn.editing.updates import edit_weight as edit_weight
    from specdyn.editing.updates import james_stein as james_stein
    from specdyn.evaluation.cifar import load_cifar10 as load_cifar10
    from specdyn.evaluation.cifar import load_cifar100 as load_cifar100
    from specdyn.evaluation.comparison import best_of as best_of
    from specdyn.evaluation.comparison import evaluate as evaluate
    from specdyn.evaluation.datasets import load_images as load_images
    from specdyn.evaluation.models import Classifier as Classifier
    from specdyn.evaluation.models import load_classifier as load_classifier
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
    "Classifier": "evaluation.models",
    "GavishDonoho": "editing.edits",
    "JamesStein": "editing.edits",
    "RandomVectors": "editing.edits",
    "Recorder": "recording.recorder",
    "RemoveTop": "editing.edits",
    "Run": "recording.run",
    "Spectrum": "spectra.result",
    "Truncate": "editing.edits",
    "best_of": "evaluation.comparison",
    "bias_table": "summaries",
    "edit_weight": "editing.updates",
    "edited": "editing.apply",
    "evaluate": "evaluation.comparison",
    "fit_sphere": "trajectories.labelled",
    "james_stein": "editing.updates",
    "james_stein_vectors": "editing.stored",
    "layer_table": "summaries",
    "load_cifar10": "evaluation.cifar",
    "load_cifar100": "evaluation.cifar",
    "load_classifier": "evaluation.models",
    "load_images": "evaluation.datasets",
    "open_run": "recording.run",
    "random_walk_baseline": "trajectories.labelled",
    "save_edited": "editing.apply",
    "spectrum": "spectra.decompose",
    "sphere_table": "summaries",
    "sweep_edits": "editing.sweep",
    "sweep_james_stein": "editing.sweep",
    "trajectory_pca": "trajectories.labelled",
}
_MODULES = {"plots": "plots", "priors": "editing.priors"}

__all__ = [
    "SpecdynError",
    "SpecdynWarning",
    "StoreError",
    "UndefinedFitError",
    "UnknownLayerError",
]
__all__ += [*_MODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"specdyn.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"specdyn.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'specdyn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
