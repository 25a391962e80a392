"""The few leading triplets of a large matrix, by block Lanczos iteration on its Gram matrix.

Each step reads the matrix once, and the Gram matrix is never formed. A result is returned only
when its residuals pass; otherwise the caller takes a direct route.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy.linalg import eigh

from specdyn._threads import RunJobs
from specdyn.spectra.result import Spectrum, assemble
from specdyn.spectra.routes import Scratch, as_array, in_float64

_SPARE_VECTORS = 4  # beyond those asked for, so that a close next value does not stall the last
_BLOCK_ENTRIES = 2**16  # a block is used twice while it is in the cache
_LEAST_STEPS = 24  # with a smaller allowance, a direct route is about as fast and cannot fail


def allowed_steps(shape: tuple[int, int], top_k: int) -> int:
    """How many steps are worth trying: those that cost half of what a direct route does."""
    short, long = sorted(shape)
    width = top_k + _SPARE_VECTORS
    direct, step = short * (long + 2.5 * short), long * (4 * width + 24)
    steps = min(int(direct / step / 2), short // (3 * width))
    return steps if steps >= _LEAST_STEPS else 0


def leading_triplets(
    matrix: torch.Tensor, top_k: int, run: RunJobs, workers: int
) -> Spectrum | None:
    """The spectrum with `values="top"`, or None if the iteration does not get there in time."""
    array = as_array(matrix)
    transposed = array.strides[0] < array.strides[1]
    rows = _Rows(array.T if transposed else array, run, workers)
    norm, is_double = rows.frobenius_norm(), matrix.dtype == torch.float64
    if not 1e-60 < norm < 1e60:  # residuals hold fourth powers
        return None
    steps = allowed_steps((array.shape[0], array.shape[1]), top_k)
    if (found := _iterate(rows, top_k, steps, is_double)) is None:
        return None
    left, values, rotation = np.linalg.svd(rows.times(found), full_matrices=False)
    dtype = np.float64 if is_double else np.float32
    sides = left.T.astype(dtype), (rotation @ found).astype(dtype)
    return assemble(values, *sides, norm, wide=not transposed)


class _Rows:
    """Float64 products with a matrix M, whose rows are shared among the workers."""

    def __init__(self, array: np.ndarray, run: RunJobs, workers: int) -> None:
        self.width = array.shape[1]
        self._parts, self._run, self._scratch = np.array_split(array, workers), run, Scratch()

    def frobenius_norm(self) -> float:
        def squares(part: np.ndarray) -> float:
            return sum(float(np.vdot(block, block)) for block in self._blocks(part))

        return math.sqrt(sum(self._run([partial(squares, part) for part in self._parts])))

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """M Xᵀ, for vectors in the rows of X."""

        def product(part: np.ndarray) -> np.ndarray:
            return np.vstack([block @ vectors.T for block in self._blocks(part)])

        return np.vstack(self._run([partial(product, part) for part in self._parts]))

    def gram_times(self, vectors: np.ndarray) -> np.ndarray:
        """X MᵀM."""

        def product(part: np.ndarray) -> np.ndarray:
            total, term = np.zeros_like(vectors), np.empty_like(vectors)
            for block in self._blocks(part):
                total += np.matmul(vectors @ block.T, block, out=term)
            return total

        return np.sum(self._run([partial(product, part) for part in self._parts]), axis=0)

    def _blocks(self, part: np.ndarray) -> Iterator[np.ndarray]:
        height = max(64, _BLOCK_ENTRIES // self.width)
        for first in range(0, len(part), height):
            block = part[first : first + height]
            yield block if block.dtype == np.float64 else in_float64(block, self._scratch)


def _iterate(rows: _Rows, top_k: int, steps: int, is_double: bool) -> np.ndarray | None:
    """The leading eigenvectors of MᵀM, in rows."""
    width = top_k + _SPARE_VECTORS
    basis, images = np.empty((2, steps * width, rows.width))
    projected = np.zeros((steps * width, steps * width))
    block, next_check = np.random.default_rng(0).standard_normal((width, rows.width)), 3
    for step in range(1, steps + 1):
        old, size = (step - 1) * width, step * width
        # Twice, as a block is mere rounding once the basis holds the whole range.
        for _ in range(2):
            block = np.linalg.qr((block - (block @ basis[:old].T) @ basis[:old]).T)[0].T
        if np.abs(block @ basis[:old].T).max(initial=0) > 1e-13:
            return None
        basis[old:size] = block
        block = images[old:size] = rows.gram_times(basis[old:size])
        projected[old:size, :size] = block @ basis[:size].T
        if step >= min(next_check, steps):
            next_check = step + 1 + step // 8
            squares, mix = eigh(projected[:size, :size], subset_by_index=(size - top_k, size - 1))
            vectors, squares = mix.T @ basis[:size], np.maximum(squares, 0)
            residuals = np.linalg.norm(mix.T @ images[:size] - squares[:, None] * vectors, axis=1)
            if is_double:
                bounds = 1e-13 * np.sqrt(squares * squares[-1])
            else:
                bounds = 1e-7 * squares + 1e-14 * squares[-1]
            if (residuals <= bounds).all():
                return vectors
    return None
