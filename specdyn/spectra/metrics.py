"""The metrics of one spectrum. docs/spectra.md defines each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from specdyn.errors import UndefinedFitError
from specdyn.spectra import noise
from specdyn.spectra.power_law import PowerLaw, fit_power_law
from specdyn.spectra.result import Spectrum, relative_zero

LEAST_TAIL_VALUES = 10
LEAST_BULK_VALUES = 4

# The spacing of each type's numbers at 1, and at 0.
_SPACINGS = {
    "bfloat16": (2.0**-7, 2.0**-133),
    "float16": (2.0**-10, 2.0**-24),
    "float32": (2.0**-23, 2.0**-149),
    "float64": (2.0**-52, 0.0),
}
_FLAT = 1e-4  # orthogonal initialisers miss by more than the rounding of their result


@dataclass(frozen=True)
class Observed:
    """What is known of one matrix. A property that is undefined raises `UndefinedFitError`.

    Attributes:
        values: descending singular values: all, only the leading ones, or several slices' pooled.
        shape: (out, in) of the matrix, or of one slice.
        vectors: the leading input and output vector, if there are any.
    """

    values: np.ndarray
    frobenius_norm: float
    shape: tuple[int, int]
    dtype: str
    vectors: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def of(cls, spectrum: Spectrum, dtype: str | None = None) -> "Observed":
        """By default, the weights are taken to be as precise as the vectors."""
        vectors = spectrum.input_vectors[0], spectrum.output_vectors[0]
        dtype = dtype or vectors[0].dtype.name
        return cls(
            spectrum.singular_values, spectrum.frobenius_norm, spectrum.shape, dtype, vectors
        )

    @cached_property
    def finite(self) -> np.ndarray:
        _require(math.isfinite(self.frobenius_norm), "the weights hold NaN or infinity")
        return self.values

    @cached_property
    def largest(self) -> float:
        _require(self.finite[0] > 0, "the matrix is zero")
        return float(self.values[0])

    @cached_property
    def complete(self) -> np.ndarray:
        _require(len(self.finite) >= min(self.shape), "only the top values were recorded")
        return self.values

    @cached_property
    def resolution(self) -> float:
        """The singular value that rounding the weights to their type could make on its own."""
        (relative, absolute), roots = _SPACINGS[self.dtype], np.sqrt(self.shape)
        spread = min(self.frobenius_norm * (1 / roots).sum(), self.values[0])
        floor = relative_zero(self.dtype == "float64") * self.values[0]
        return max(relative * spread + absolute * roots.sum() / 2, floor)

    @cached_property
    def nonzero(self) -> np.ndarray:
        return self.complete[self.complete > self.resolution]

    @cached_property
    def noise(self) -> float:
        _require(min(self.shape) >= LEAST_BULK_VALUES, "too few values to tell the noise")
        _require(self.largest and 2 * len(self.nonzero) > len(self.values), "most values are zero")
        return noise.noise_scale(self.values, self.shape)

    @cached_property
    def spikes(self) -> np.ndarray:
        return self.values[self.values > noise.spike_threshold(self.shape, self.noise)]

    @cached_property
    def least_span(self) -> float:
        """Values closer than this are as good as equal."""
        return max(2 * self.resolution, _FLAT * self.largest)

    @cached_property
    def tail(self) -> PowerLaw:
        enough = self.largest and len(self.nonzero) >= LEAST_TAIL_VALUES
        _require(enough, f"a power law needs {LEAST_TAIL_VALUES} nonzero values")
        if fit := fit_power_law(self.nonzero, self.least_span):
            return fit
        raise UndefinedFitError("the values are all equal, so there is no tail")


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UndefinedFitError(reason)


def _norms(matrix: Observed) -> tuple[float, ...]:
    return matrix.finite[0], matrix.frobenius_norm


def _norm_ratios(matrix: Observed) -> tuple[float, ...]:
    largest, norm = matrix.largest, matrix.frobenius_norm
    return 2 * math.log10(largest), 2 * math.log10(norm), (norm / largest) ** 2


def _gaps(matrix: Observed) -> tuple[float, ...]:
    _require(matrix.largest and len(matrix.values) > 1, "there is only one value")
    gap = matrix.largest - matrix.values[1]
    return gap, gap / matrix.largest


def _rank(matrix: Observed) -> tuple[float, ...]:
    return (len(matrix.nonzero),)


def _entropies(matrix: Observed) -> tuple[float, ...]:
    def entropy(weights: np.ndarray) -> float:
        shares = weights / weights.sum()
        return max(-shares @ np.log(shares), 0.0)

    _require(matrix.largest and len(matrix.nonzero), "the weights are too small for their type")
    values = matrix.nonzero / matrix.largest
    return math.exp(entropy(values)), entropy(values**2) / math.log(max(len(values), 2))


def _bulk(matrix: Observed) -> tuple[float, ...]:
    law, (outputs, inputs) = (matrix.shape, matrix.noise), matrix.shape
    _, edge = noise.bulk_edges(*law)
    return (
        matrix.noise,
        edge,
        len(matrix.spikes),
        (matrix.values > noise.hard_threshold(*law)).sum(),
        (edge / matrix.largest) ** 2,
        noise.expected_overlap(matrix.largest, inputs, outputs, matrix.noise),
        noise.expected_overlap(matrix.largest, outputs, inputs, matrix.noise),
    )


def _power_law(matrix: Observed) -> tuple[float, ...]:
    tail = matrix.tail
    weighted = tail.alpha * 2 * math.log10(matrix.largest)
    # Relative to the largest, as λ^α itself overflows for a steep tail.
    rest = math.log10(((matrix.nonzero / matrix.largest) ** (2 * tail.alpha)).sum())
    return tail.alpha, tail.error, tail.size, tail.start, tail.distance, weighted, weighted + rest


def _localization(matrix: Observed) -> tuple[float, ...]:
    is_alone = matrix.largest - matrix.values[1:2].sum() > matrix.resolution
    if matrix.vectors is None:
        raise UndefinedFitError("pooled slices have no vectors")
    _require(is_alone, "the leading values are equal, so no one vector leads")
    squares = [np.square(vector, dtype=np.float64) for vector in matrix.vectors]
    return tuple((len(square) + 2) / 3 * (square @ square) for square in squares)


# Metrics that are defined or undefined together.
_GROUPS: dict[str, Callable[[Observed], tuple[float, ...]]] = {
    "spectral_norm frobenius_norm": _norms,
    "log_spectral_norm log_norm stable_rank": _norm_ratios,
    "gap relative_gap": _gaps,
    "rank": _rank,
    "effective_rank entropy": _entropies,
    "noise bulk_edge spikes signal_rank mp_soft_rank input_overlap output_overlap": _bulk,
    "alpha alpha_error tail_size tail_start ks_distance weighted_alpha log_alpha_norm": _power_law,
    "input_localization output_localization": _localization,
}
METRICS = tuple(name for names in _GROUPS for name in names.split())


def measure(matrix: Observed) -> tuple[list[float], list[str]]:
    """The value of each of `METRICS`, and the reasons for those that are NaN."""
    numbers: list[float] = []
    reasons = []
    for names, compute in _GROUPS.items():
        try:
            numbers += compute(matrix)
        except UndefinedFitError as error:
            numbers += [math.nan] * len(names.split())
            reasons.append(str(error))
    return numbers, list(dict.fromkeys(reasons))
