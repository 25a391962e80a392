"""Gavish and Donoho's optimal hard threshold and shrinker for singular values."""

import math

import numpy as np

from specdyn.spectra.noise import noise_scale


def threshold_factor(ratio: float) -> float:
    """λ*, the threshold in units of σ√N.

    >>> math.isclose(threshold_factor(1), 4 / math.sqrt(3))
    True
    """
    root = math.sqrt(ratio**2 + 14 * ratio + 1)
    return math.sqrt(2 * (ratio + 1) + 8 * ratio / (ratio + 1 + root))


def denoised_values(values: np.ndarray, shape: tuple[int, int], shrink: bool) -> np.ndarray:
    """The new values of the leading components that survive, given all the old ones."""
    short, long = sorted(shape)
    ratio, unit = short / long, noise_scale(values, shape) * math.sqrt(long)
    if not shrink or unit == 0:
        return values[values > threshold_factor(ratio) * unit]
    y = values[values > (1 + math.sqrt(ratio)) * unit] / unit
    return unit * np.sqrt(np.maximum((y**2 - ratio - 1) ** 2 - 4 * ratio, 0)) / y
