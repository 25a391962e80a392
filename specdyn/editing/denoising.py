"""Gavish and Donoho's optimal hard threshold and shrinker for singular values."""

import math

import numpy as np

from specdyn.spectra.noise import hard_threshold, noise_scale


def denoised_values(values: np.ndarray, shape: tuple[int, int], shrink: bool) -> np.ndarray:
    """The new values of the leading components that survive, given all the old ones."""
    (short, long), noise = sorted(shape), noise_scale(values, shape)
    ratio, unit = short / long, noise * math.sqrt(long)
    if not shrink or unit == 0:
        return values[values > hard_threshold(shape, noise)]
    y = values[values > (1 + math.sqrt(ratio)) * unit] / unit
    return unit * np.sqrt(np.maximum((y**2 - ratio - 1) ** 2 - 4 * ratio, 0)) / y
