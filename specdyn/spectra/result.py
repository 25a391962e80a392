"""What every decomposition returns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Side = Literal["input", "output"]
SIDES: tuple[Side, Side] = ("input", "output")


def relative_zero(is_float64: bool) -> float:
    """The share of the largest singular value below which a decomposition cannot tell from 0."""
    return 1e-13 if is_float64 else 1e-6


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Singular values and leading vectors of W, with W @ input_vectors[i] = s[i] output_vectors[i].

    Attributes:
        singular_values: (r,) float64, descending; (k,) with `values="top"`.
        input_vectors: (k, in), orthonormal rows. The largest entry of each is positive.
        output_vectors: (k, out), orthonormal rows.
        frobenius_norm: the norm of the whole matrix. NaN if the matrix is not finite.

    Vectors are float64 for a float64 matrix and float32 otherwise.
    """

    singular_values: np.ndarray
    input_vectors: np.ndarray
    output_vectors: np.ndarray
    frobenius_norm: float

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.frobenius_norm))

    @property
    def shape(self) -> tuple[int, int]:
        """(out, in) of the matrix."""
        return self.output_vectors.shape[1], self.input_vectors.shape[1]

    @property
    def zero(self) -> float:
        return relative_zero(self.input_vectors.dtype == np.float64)

    def vectors(self, side: Side) -> np.ndarray:
        return self.input_vectors if side == "input" else self.output_vectors

    def rounded_values(self) -> np.ndarray:
        """The singular values, with exactly 0 for those that are numerically zero."""
        values = self.singular_values
        return np.where(values > self.zero * values[0], values, 0)


def assemble(
    values: np.ndarray, short: np.ndarray, long: np.ndarray, norm: float, *, wide: bool
) -> Spectrum:
    """Name the vectors of a matrix's short and long sides, and fix the sign of each pair."""
    outputs, inputs = (short, long) if wide else (long, short)
    peaks = inputs[np.arange(len(inputs)), np.abs(inputs).argmax(axis=1)]
    signs = np.sign(peaks)[:, None]
    return Spectrum(values, signs * inputs, signs * outputs, float(norm))


def undefined(shape: tuple[int, ...], modes: int, all_values: bool) -> Spectrum:
    """The all-NaN spectrum of a matrix that holds NaN or infinity."""
    outputs, inputs = shape
    return Spectrum(
        np.full(min(shape) if all_values else modes, np.nan),
        np.full((modes, inputs), np.nan),
        np.full((modes, outputs), np.nan),
        np.nan,
    )
