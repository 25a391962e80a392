"""Paths that learn nothing, matched to an observed one.

Walks on the sphere repeat its step angles. Each direction is a·m + √(1 − a²)·ξ, renormalised,
with ξ uniformly random and m a direction that is carried along the path:

    isotropic   a = 0
    momentum    a = ρ, and m is the last direction
    drift       a = √f, and m is one fixed direction

Those spread their steps over all dimensions. A vector whose singular value has close neighbours
turns mostly toward theirs, even under pure noise, and so beats them. The `flipped` null keeps that:
it takes the path's own steps, each forward or back at random.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from specdyn._threads import allowed_threads, blas_threads, team
from specdyn.trajectories.alignment import LEAST_OVERLAP, step_angles
from specdyn.trajectories.frechet import unit
from specdyn.trajectories.pca import leading_axes
from specdyn.trajectories.spheres import fit_spheres

NULLS = ("isotropic", "momentum", "drift", "flipped")

Progress = Callable[[int], object] | None

_BATCH_WALKS = 125  # enough to hide Python's overhead in each step
_BATCH_ENTRIES = 16_000_000  # but long walks get at most 128 MB an array
_MAX_WORKERS = 8


def sphere_walks(
    angles: np.ndarray,
    ambient: int,
    walks: int,
    rng: np.random.Generator,
    null: str = "isotropic",
    strength: float = 0.0,
) -> np.ndarray:
    """Walks on S^(ambient − 1), with `strength` as ρ or f.

    T steps span T + 1 dimensions, so a walk is written in a basis that grows with it: a random
    direction has Gaussian parts on the axes in use, and a χ-distributed part on one new axis.
    That is exact, at any ambient dimension. The carried direction starts on an axis of its own.

    Returns:
        (walks, T + 1, at most T + 2) unit vectors.
    """
    weight = np.sqrt(strength) if null == "drift" else strength
    first_axes = 2 if weight else 1
    width = min(len(angles) + first_axes, ambient)
    paths, memory = np.zeros((walks, len(angles) + 1, width)), np.zeros((walks, width))
    paths[:, 0, 0] = memory[:, 1] = 1
    for step, angle in enumerate(angles):
        known = step + first_axes
        used = min(known + 1, width)
        point, direction = paths[:, step, :used], rng.standard_normal((walks, used))
        if used > known:
            direction[:, -1] = np.sqrt(rng.chisquare(ambient - known, walks))
        _make_tangent(direction, point, np.sqrt(1 - weight**2))
        if weight:
            carried = memory[:, :used]
            direction += weight * carried
            _make_tangent(direction, point)
            carried[:] = _transported(carried if null == "drift" else None, point, direction, angle)
        np.add(np.cos(angle) * point, np.sin(angle) * direction, out=paths[:, step + 1, :used])
    return paths


def flipped_walks(points: np.ndarray, walks: int, rng: np.random.Generator) -> np.ndarray:
    """(walks, T, p): walks that take the steps of (T, p) unit vectors with random signs."""
    paths = np.empty((walks, *points.shape))
    paths[:, 0] = points[0]
    for step, (angle, own) in enumerate(zip(step_angles(points), _directions(points), strict=True)):
        point, direction = paths[:, step], np.outer(rng.choice([-1.0, 1.0], walks), own)
        _make_tangent(direction, point)
        paths[:, step + 1] = unit(np.cos(angle) * point + np.sin(angle) * direction)
    return paths


def estimated_strength(points: np.ndarray, null: str) -> float:
    """ρ or f for (T, p) aligned unit vectors: a mean cosine between steps, carried side by side.

    ρ compares neighbours, and f the first third with the last. Long steps shape a path most, so
    each pair is weighted by its two angles. A jump is a change of vector, and has no weight.
    """
    if null not in ("momentum", "drift"):
        return 0.0
    angles, starts, directions = step_angles(points), points[:-1], _directions(points)
    lengths = np.where(np.cos(angles) < LEAST_OVERLAP, 0, angles)
    if null == "momentum":
        arriving = _transported(None, starts, directions, angles[:, None])
        weights = lengths[:-1] * lengths[1:]
        total, weight = weights @ np.vecdot(arriving[:-1], directions[1:]), weights.sum()
        return float(np.clip(total / weight, -1, 1)) if weight else 0.0
    third = max(len(angles) // 3, 1)
    early, total = np.zeros(points.shape[1]), 0.0
    for step, (point, direction, angle) in enumerate(zip(starts, directions, angles, strict=True)):
        if step < third:
            early += lengths[step] * direction
        elif step >= len(angles) - third:
            total += lengths[step] * (early @ direction)
        early = _transported(early, point, direction, angle)
    weight = lengths[:third].sum() * lengths[-third:].sum()
    return float(np.clip(total / weight, 0, 1)) if weight else 0.0


def null_fits(
    points: np.ndarray,
    dim: int,
    kind: str,
    null: str,
    strength: float,
    walks: int,
    seed: int,
    progress: Progress = None,
) -> np.ndarray:
    """(2, walks): the scores and RSS of spheres fitted to walks that are matched to `points`."""
    angles, (steps, ambient) = step_angles(points), points.shape
    spanned = _in_span(points) if null == "flipped" else points

    def simulate(count: int, rng: np.random.Generator) -> np.ndarray:
        if null == "flipped":
            paths = flipped_walks(spanned, count, rng)
        else:
            paths = sphere_walks(angles, ambient, count, rng, null, strength)
        fits = fit_spheres(paths, dim, kind)
        return np.stack([fits.score, fits.rss])

    return _in_batches(simulate, walks, steps * min(steps, ambient), seed, progress)


def flipped_shares(
    points: np.ndarray, flips: int, seed: int, progress: Progress = None
) -> tuple[float, np.ndarray]:
    """The first principal component's share of a path, and of it with its steps' signs flipped."""
    increments = _in_span(np.diff(points, axis=0))
    increments /= np.abs(increments).max()

    def shares(signs: np.ndarray) -> np.ndarray:
        paths = np.zeros((len(signs), len(points), increments.shape[1]))
        np.cumsum(signs[..., None] * increments, axis=1, out=paths[:, 1:])
        paths -= paths.mean(axis=1, keepdims=True)
        first = (paths @ leading_axes(paths, 1))[..., 0]
        return np.vecdot(first, first) / np.einsum("bti,bti->b", paths, paths)

    def simulate(count: int, rng: np.random.Generator) -> np.ndarray:
        return shares(rng.choice([-1.0, 1.0], (count, len(increments))))

    null = _in_batches(simulate, flips, increments.size, seed, progress)
    return shares(np.ones((1, len(increments)))).item(), null


def _in_batches(
    simulate: Callable[[int, np.random.Generator], np.ndarray],
    walks: int,
    entries: int,
    seed: int,
    progress: Progress,
) -> np.ndarray:
    """Join the results of batches that share the cores. The thread count does not affect them."""
    size = max(1, min(_BATCH_WALKS, _BATCH_ENTRIES // entries))
    sizes = [min(size, walks - start) for start in range(0, walks, size)]

    def batch(count: int, rng: np.random.Generator) -> np.ndarray:
        result = simulate(count, rng)
        if progress:
            progress(count)
        return result

    generators = np.random.default_rng(seed).spawn(len(sizes))
    jobs = [partial(batch, *arguments) for arguments in zip(sizes, generators, strict=True)]
    with team(min(allowed_threads(), _MAX_WORKERS)) as run:
        return np.hstack(run(jobs))


def _in_span(rows: np.ndarray) -> np.ndarray:
    with blas_threads(1):  # its idle threads would spin beside the walks that follow
        return np.transpose(np.linalg.qr(rows.T, mode="r"))


def _directions(points: np.ndarray) -> np.ndarray:
    """The unit tangent along which each step sets out."""
    chords, starts = np.diff(points, axis=0), points[:-1]
    return unit(chords - np.vecdot(chords, starts)[:, None] * starts)


def _make_tangent(vectors: np.ndarray, points: np.ndarray, length: float = 1.0) -> None:
    # Dividing by the point's length keeps rounding from feeding on itself in low dimension.
    vectors -= (np.vecdot(vectors, points) / np.vecdot(points, points))[:, None] * points
    vectors *= (length / np.sqrt(np.vecdot(vectors, vectors) + 1e-300))[:, None]


def _transported(
    vector: np.ndarray | None, point: np.ndarray, direction: np.ndarray, angle: np.ndarray
) -> np.ndarray:
    """A tangent vector, or with None the direction itself, after a step along a great circle."""
    arriving = np.cos(angle) * direction - np.sin(angle) * point
    if vector is None:
        return arriving
    return vector + np.vecdot(vector, direction)[..., None] * (arriving - direction)
