"""Fréchet means on a unit sphere, for a batch of point sets at once."""

import numpy as np

from specdyn.trajectories.fixed_point import Arrays, converge

_CANDIDATES = 32  # of the points, and as many other directions
_RESTARTS = 4


def frechet_mean(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The point of least summed squared arc length to each set, and that sum.

    Args:
        points: (B, T, k + 1) unit vectors.

    Returns:
        (B, k + 1) means and (B,) sums. They are exact on a circle. Higher up, the search has
        several starts for sets that reach past one hemisphere.
    """
    if points.shape[-1] == 2:
        return _circle_mean(points)
    means, sums = _descend(points, unit(points.sum(axis=1)))
    spread = np.flatnonzero(np.vecdot(points, means[:, None]).min(axis=1) <= 0)
    if len(spread):
        starts = _promising_starts(points[spread])
        for start in starts.swapaxes(0, 1):
            other_means, other_sums = _descend(points[spread], start)
            better = other_sums < sums[spread]
            means[spread[better]], sums[spread[better]] = other_means[better], other_sums[better]
    return means, sums


def unit(vectors: np.ndarray) -> np.ndarray:
    """Vectors of length 1 along the last axis; a zero vector becomes the first axis."""
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., None]
    result = vectors / np.where(lengths > 0, lengths, 1)
    result[..., :1] += lengths == 0
    return result


def _circle_mean(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut the circle at each of the T gaps and unroll it: the best plain mean is the answer."""
    count = points.shape[1]
    turns = points[..., 0] + 1j * points[..., 1]
    # Measuring from the first point keeps a tight cluster away from the cut at ±π.
    angles = np.sort(np.angle(turns * turns[:, :1].conj()), axis=1)
    centred = angles - angles.mean(axis=1, keepdims=True)
    moved = np.arange(count)  # how many of the lowest angles go round by 2π
    below = np.cumsum(centred, axis=1) - centred
    extra = 4 * np.pi * below + 4 * np.pi**2 * moved * (1 - moved / count)
    mean = angles.mean(axis=1) + 2 * np.pi * extra.argmin(axis=1) / count
    direction = turns[:, 0] * np.exp(1j * mean)
    sums = np.square(centred).sum(axis=1) + extra.min(axis=1)
    return np.column_stack([direction.real, direction.imag]), sums


def _descend(points: np.ndarray, start: np.ndarray) -> Arrays:
    """Steps to the mean of the logarithms, which never raise the sum on a sphere."""

    def update(columns: np.ndarray, mean: np.ndarray, _: np.ndarray) -> tuple[Arrays, np.ndarray]:
        cosines = mean[:, None] @ columns
        tangents = columns - mean[..., None] * cosines
        sines = np.sqrt(np.einsum("bit,bit->bt", tangents, tangents))
        angles = np.arctan2(sines, cosines[:, 0])
        move = np.vecdot(tangents, (angles / np.maximum(sines, 1e-300))[:, None]) / angles.shape[1]
        sums, length = np.vecdot(angles, angles), np.sqrt(np.vecdot(move, move))[:, None]
        done = length[:, 0] <= 1e-8 * np.sqrt(sums / angles.shape[1]) + 1e-15
        return (unit(np.cos(length) * mean + np.sinc(length / np.pi) * move), sums), done

    columns = np.ascontiguousarray(points.mT)
    return converge(update, (columns,), (start, np.zeros(len(start))), limit=1000)


def _promising_starts(points: np.ndarray) -> np.ndarray:
    """(B, restarts, k + 1): the best among some of the points and some other directions."""
    count = points.shape[1]
    some = np.linspace(0, count - 1, min(count, _CANDIDATES)).astype(int)
    # Directions in the points' principal axes turn with them, so their frame does not matter.
    axes = np.linalg.eigh(points.mT @ points).eigenvectors
    axes *= np.copysign(1, points[:, :1] @ axes)
    directions = unit(np.random.default_rng(0).standard_normal((_CANDIDATES, points.shape[2])))
    candidates = np.concatenate([points[:, some], directions @ axes.mT], axis=1)
    angles = np.arccos(np.clip(candidates @ points.mT, -1, 1).astype(np.float32))
    best = np.argsort(np.vecdot(angles, angles), axis=1)[:, :_RESTARTS]
    return np.take_along_axis(candidates, best[..., None], axis=1)
