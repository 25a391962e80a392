"""Principal components of paths."""

import numpy as np

from specdyn.trajectories.fixed_point import Arrays, converge

_OVERSAMPLING = 4


def principal_components(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Centred PCA of (T, p) points, with each component turned so that the path ends higher.

    Returns:
        (T, r) coordinates, (r, p) components and (r,) variances, for r = min(T − 1, p).
    """
    left, values, right = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    rank = min(len(points) - 1, points.shape[1])
    signs = np.where(left[-1] < left[0], -1, 1)
    variances = values[:rank] ** 2 / (len(points) - 1)
    return (left * signs * values)[:, :rank], (right * signs[:, None])[:rank], variances


def random_walk_shares(points: int) -> np.ndarray:
    """Each component's share of the variance of an even random walk in high dimension.

    >>> random_walk_shares(100)[:2].round(3)
    array([0.608, 0.152])
    """
    angles = np.pi * np.arange(1, points) / (2 * points)
    return 3 / (2 * (points**2 - 1) * np.sin(angles) ** 2)


def leading_axes(paths: np.ndarray, count: int) -> np.ndarray:
    """(B, p, count): the leading uncentred principal axes of (B, T, p) paths.

    Subspace iteration costs T·p a round where an SVD costs T²·p, and a path needs few rounds.
    """
    steps = paths.shape[1]
    width = min(count + _OVERSAMPLING, *paths.shape[1:])
    # A walk's components are near cosines over time; the noise reaches those of any other path.
    cosines = np.cos(np.pi * np.outer(np.arange(steps) + 0.5, np.arange(width)) / steps)
    weights = cosines + 0.01 * np.random.default_rng(0).standard_normal(cosines.shape)

    def update(
        paths: np.ndarray, images: np.ndarray, _: np.ndarray, before: np.ndarray
    ) -> tuple[Arrays, np.ndarray]:
        axes = np.linalg.qr(paths.mT @ images).Q
        images = paths @ axes
        squares, rotation = np.linalg.eigh(images.mT @ images)
        least = squares[:, -count]
        done = least - before <= 1e-4 * least + 1e-14 * squares[:, -1]
        rotation = rotation[..., ::-1]
        return (images @ rotation, axes @ rotation[..., :count], least), done

    batch = len(paths)
    start = np.broadcast_to(weights, (batch, *weights.shape))
    state = (start, np.zeros((batch, paths.shape[2], count)), np.full(batch, -np.inf))
    return converge(update, (paths,), state, limit=200)[1]
