"""The James–Stein correction written straight from its formulas, on a full float64 SVD."""

import numpy as np
from scipy.integrate import quad
from scipy.linalg import polar, sqrtm
from scipy.optimize import brentq


def spiked(p, n, strengths, rng, prior_cosine=0.0):
    """A p×n matrix of unit noise, its planted p-side vectors, and their singular values."""
    vectors = np.linalg.qr(rng.standard_normal((p, len(strengths))))[0]
    if prior_cosine:
        ones = np.ones(p) / np.sqrt(p)
        apart = vectors[:, 0] - ones * (ones @ vectors[:, 0])
        apart *= np.sqrt(1 - prior_cosine**2) / np.linalg.norm(apart)
        vectors[:, 0] = prior_cosine * ones + apart
        vectors = np.linalg.qr(vectors)[0]
    values = np.sqrt(n * np.asarray(strengths, float))
    other = np.linalg.qr(rng.standard_normal((n, len(strengths))))[0]
    return (vectors * values) @ other.T + rng.standard_normal((p, n)), vectors, values


def sigma(values, shape):
    m, big = sorted(shape)
    low, high = (1 - np.sqrt(m / big)) ** 2, (1 + np.sqrt(m / big)) ** 2

    def density(x):
        return np.sqrt((high - x) * (x - low)) / (2 * np.pi * x * m / big)

    median = brentq(lambda x: quad(density, low, x)[0] - 0.5, low + 1e-9, high - 1e-9)
    return np.median(values) / np.sqrt(big * median)


def noise_levels(s, p, n, q, noise):
    trace, rank = np.sum(s[q:] ** 2) / n, len(s)
    if noise == "spike":
        gamma, variance, levels = p / n, sigma(s, (p, n)) ** 2, []
        for value in s[:q]:
            z = value**2 / (n * variance) - 1 - gamma
            theta = (z + np.sqrt(z * z - 4 * gamma)) / 2 if z > 2 * gamma**0.5 else gamma**0.5
            levels.append(min(variance * gamma * (1 + 1 / theta) ** 2, value**2 / n))
        return np.array(levels)
    level = {
        "default": p * trace / ((p - q) * (n - q)),
        "published": trace / (rank - q),
        "published_alt": trace / (rank - (1 + rank / p) * q),
    }[noise]
    return np.full(q, level)


def james_stein(weight, q, side="input", prior=None, singular_values=False, noise="default"):
    w = weight.T if side == "input" else weight
    (p, n), (u, s, vt) = w.shape, np.linalg.svd(w, full_matrices=False)
    a = np.ones((p, 1)) if prior is None else np.atleast_2d(prior).T
    h = u[:, :q] * s[:q] / np.sqrt(n)
    m, nu = a @ np.linalg.lstsq(a, h)[0], np.sqrt(noise_levels(s, p, n, q, noise))
    r = (h - m) / nu
    j, e = np.linalg.eigh(r.T @ r)
    shrunk = m + r @ e @ np.diag(1 - 1 / np.maximum(j, 1)) @ e.T * nu
    basis = shrunk @ np.linalg.inv(sqrtm(shrunk.T @ shrunk))
    u[:, :q] = basis @ polar(basis.T @ u[:, :q])[0]
    if singular_values:
        s[:q] = np.sqrt(n * np.maximum(s[:q] ** 2 / n - noise_levels(s, p, n, q, "published"), 0))
    return ((u * s) @ vt).T if side == "input" else (u * s) @ vt
