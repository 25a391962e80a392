"""Random walks on a sphere that repeat a path's step angles."""

from collections.abc import Callable
from functools import partial

import numpy as np

from specdyn._threads import allowed_threads, team
from specdyn.trajectories.spheres import fit_spheres

_BATCH_WALKS = 125  # enough to hide Python's overhead in each step
_BATCH_ENTRIES = 16_000_000  # but long walks get at most 128 MB an array
_MAX_WORKERS = 8


def isotropic_walks(
    angles: np.ndarray, ambient: int, walks: int, rng: np.random.Generator
) -> np.ndarray:
    """Walks on S^(ambient − 1) that take each step in a uniformly random direction.

    T steps span T + 1 dimensions, so a walk is written in a basis that grows with it: a random
    direction has Gaussian parts on the axes in use, and a χ-distributed part on one new axis.
    That is exact, at any ambient dimension.

    Returns:
        (walks, T + 1, min(T + 1, ambient)) unit vectors.
    """
    width = min(len(angles) + 1, ambient)
    paths = np.zeros((walks, len(angles) + 1, width))
    paths[:, 0, 0] = 1
    for step, angle in enumerate(angles):
        used = min(step + 2, width)
        point, direction = paths[:, step, :used], rng.standard_normal((walks, used))
        if used == step + 2:
            direction[:, -1] = np.sqrt(rng.chisquare(ambient - step - 1, walks))
        # Dividing by the point's length keeps rounding from feeding on itself in low dimension.
        direction -= (np.vecdot(direction, point) / np.vecdot(point, point))[:, None] * point
        direction *= (np.sin(angle) / np.sqrt(np.vecdot(direction, direction)))[:, None]
        np.add(np.cos(angle) * point, direction, out=paths[:, step + 1, :used])
    return paths


NULLS = {"isotropic": isotropic_walks}


def null_fits(
    angles: np.ndarray,
    ambient: int,
    dim: int,
    kind: str,
    null: str,
    walks: int,
    seed: int,
    progress: Callable[[int], object] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The scores and RSS of spheres fitted to walks. The thread count does not affect them."""
    points = len(angles) + 1
    entries = points * min(points, ambient)
    size = max(1, min(_BATCH_WALKS, _BATCH_ENTRIES // entries))
    sizes = [min(size, walks - start) for start in range(0, walks, size)]

    def batch(count: int, rng: np.random.Generator) -> np.ndarray:
        fits = fit_spheres(NULLS[null](angles, ambient, count, rng), dim, kind)
        if progress:
            progress(count)
        return np.stack([fits.score, fits.rss])

    generators = np.random.default_rng(seed).spawn(len(sizes))
    jobs = [partial(batch, *arguments) for arguments in zip(sizes, generators, strict=True)]
    with team(min(allowed_threads(), _MAX_WORKERS)) as run:
        scores, rss = np.hstack(run(jobs))
    return scores, rss
