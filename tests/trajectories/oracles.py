"""The definitions, written plainly: one path at a time, in full dimension."""

import numpy as np

from specdyn.trajectories.geometry import geomstats_modules


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def walk(angles, ambient, rng, drift=0.0):
    points, pull = [unit(rng.standard_normal(ambient))], unit(rng.standard_normal(ambient))
    for angle in angles:
        direction = unit(rng.standard_normal(ambient)) + drift * pull
        direction = unit(direction - (direction @ points[-1]) * points[-1])
        points.append(unit(np.cos(angle) * points[-1] + np.sin(angle) * direction))
    return np.array(points)


def polar(matrix):
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


def arcs(points, centres):
    return np.square(np.arccos(np.clip(centres @ points.T, -1, 1))).sum(axis=-1)


def geomstats_mean(points):
    _, hypersphere = geomstats_modules()
    from geomstats.learning.frechet_mean import GradientDescent

    space = hypersphere.Hypersphere(points.shape[1] - 1)
    descent = GradientDescent(epsilon=1e-20 / space.dim, max_iter=1000)
    return descent.minimize(space, points)


def least_arcs(points):
    """Brute force over random centres, closing in on the best."""
    rng, best = np.random.default_rng(0), points[0]
    for reach, count in [(100, 20_000)] + [(0.5**n, 100) for n in range(2, 22)]:
        centres = np.vstack([best, unit(best + reach * rng.standard_normal((count, len(best))))])
        best = centres[arcs(points, centres).argmin()]
    return arcs(points, best)


def fit(points, dim, kind, rounds):
    """The plain alternating iteration. Returns RSS, radius and the unit coordinates."""
    mean = points.mean(axis=0)
    basis = np.linalg.svd(points - mean * (kind == "small"), full_matrices=False).Vh[: dim + 1].T
    axis, angle = np.zeros_like(mean), np.pi / 2
    if kind == "small":
        axis = unit(mean - basis @ (basis.T @ mean))
    for _ in range(rounds):
        on_sphere = unit(points @ basis)
        if kind == "great":
            basis = polar(points.T @ on_sphere)
            continue
        angle = np.arctan2(np.linalg.norm(points @ basis, axis=1).sum(), axis @ points.sum(axis=0))
        pulls = np.cos(angle) * points.sum(axis=0), np.sin(angle) * points.T @ on_sphere
        frame = polar(np.column_stack(pulls))
        axis, basis = frame[:, 0], frame[:, 1:]
    on_sphere = unit(points @ basis)
    projections = np.cos(angle) * axis + np.sin(angle) * on_sphere @ basis.T
    return np.square(points - projections).sum(), np.sin(angle), on_sphere
