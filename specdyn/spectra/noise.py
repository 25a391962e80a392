"""The noise in a matrix, judged by the Marchenko–Pastur law."""

import math
from functools import cache

import numpy as np
from scipy.integrate import quad
from scipy.optimize import brentq


@cache
def marchenko_pastur_median(ratio: float) -> float:
    """The median eigenvalue of unit noise, for a short side of `ratio` times the long one.

    >>> round(marchenko_pastur_median(1), 6), round(marchenko_pastur_median(0.5), 6)
    (0.652776, 0.830466)
    """

    # Over the angle t, the density has no square roots at its edges.
    def eigenvalue(angle: float) -> float:
        return 1 + ratio - 2 * math.sqrt(ratio) * math.cos(angle)

    def density(angle: float) -> float:
        return 2 * math.sin(angle) ** 2 / (math.pi * eigenvalue(angle))

    return eigenvalue(brentq(lambda angle: quad(density, 0, angle)[0] - 0.5, 0.5, 2))


def noise_scale(values: np.ndarray, shape: tuple[int, int]) -> float:
    """σ̂, the standard deviation of the noise in one entry, from all the singular values."""
    short, long = sorted(shape)
    return float(np.median(values)) / math.sqrt(long * marchenko_pastur_median(short / long))
