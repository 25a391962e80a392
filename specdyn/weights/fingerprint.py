"""Tell whether a model has changed, without keeping a copy of it."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import nn

from specdyn.errors import SpecdynError
from specdyn.weights.layer import Layer


class Fingerprint:
    """A model's state at a moment when its layers had the Frobenius `norms`."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], norms: np.ndarray) -> None:
        self._model, self._layers, self._norms = model, layers, norms
        self._writes = self._count_writes()

    def has_changed(self) -> bool:
        if self._count_writes() != self._writes:
            return True
        # Writes through `.data` are not counted, but they move the norms.
        try:
            norms = np.array([_norm(layer.read()) for layer in self._layers])
        except SpecdynError:  # a layer was removed or resized
            return True
        return not np.allclose(norms, self._norms, rtol=1e-11, atol=0, equal_nan=True)

    def _count_writes(self) -> list[tuple[int, int]]:
        """Autograd's count of in-place writes to each tensor."""
        return [
            (id(tensor), 0 if _untracked(tensor) else tensor._version)
            for module in self._model.modules()
            for tensor in chain(module._parameters.values(), module._buffers.values())
            if tensor is not None
        ]


def _untracked(tensor: torch.Tensor) -> bool:
    return nn.parameter.is_lazy(tensor) or tensor.is_inference()


def _norm(matrix: torch.Tensor) -> float:
    """As a snapshot stores it: at any scale, and NaN for a matrix that is not finite."""
    peak = float(matrix.abs().max())
    scaled = matrix.to("cpu", torch.float64, copy=True).div_(peak or 1.0)
    return peak * float(scaled.square_().sum().sqrt())
