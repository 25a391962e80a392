"""How often each test rejects on data simulated under its own null.

    python analyses/false_positives.py

The walks here are simulated in full dimension, by other code than the library's.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import binomtest
from torch import nn

import specdyn

ANGLES = np.geomspace(0.2, 0.02, 50)  # steps shrink as training goes on
WALKS = 99
TRUTHS = [("isotropic", 0), ("momentum", 0.5), ("momentum", 0.9), ("drift", 0.05), ("drift", 0.3)]
SHAPES = [(10, 256), (16, 16), (64, 64), (64, 576), (256, 256), (256, 1024)]
ENTRIES = {"Gaussian": nn.init.normal_, "uniform": lambda w: nn.init.uniform_(w, -1, 1)}


def walk(null: str, strength: float, ambient: int, rng: np.random.Generator) -> np.ndarray:
    def tangent(vector: np.ndarray) -> np.ndarray:
        vector = vector - (vector @ points[-1]) * points[-1]
        return vector / np.linalg.norm(vector)

    points = [np.eye(1, ambient)[0]]
    carried = tangent(rng.standard_normal(ambient))
    weight = strength**0.5 if null == "drift" else strength
    for angle in ANGLES:
        noise = tangent(rng.standard_normal(ambient))
        step = tangent(weight * carried + (1 - weight**2) ** 0.5 * noise)
        points.append(np.cos(angle) * points[-1] + np.sin(angle) * step)
        source, middle = carried if null == "drift" else step, points[-2] + points[-1]
        carried = source - 2 * (source @ middle) / (middle @ middle) * middle
    return np.array(points)


def rate(test: str, data: str, nominal: float, rejected: np.ndarray) -> dict[str, object]:
    low, high = binomtest(int(np.sum(rejected)), len(rejected)).proportion_ci()
    found = {"trials": len(rejected), "rate": np.mean(rejected), "low": low, "high": high}
    print(f"{test}, on {data}: {found['rate']:.1%} [{low:.1%}, {high:.1%}]", flush=True)
    return {"test": test, "data": data, "nominal": nominal} | found


def p_values_of(paths: Iterator[np.ndarray]) -> pd.DataFrame:
    test = partial(specdyn.random_walk_baseline, null="all", walks=WALKS)
    return pd.DataFrame(test(path, seed=n).p_value.to_series() for n, path in enumerate(paths))


def sphere_rates(trials: int, rng: np.random.Generator) -> Iterator[dict[str, object]]:
    for ambient in (64, 3072):
        for null, strength in TRUTHS:
            p_values = p_values_of(walk(null, strength, ambient, rng) for _ in range(trials))
            data = f"{null} {strength or ''}".strip() + f", p = {ambient}"
            yield rate(null, data, 0.05, p_values[null] <= 0.05)
            yield rate("hardest", data, 0.05, p_values.max(axis=1) <= 0.05)


def weight_noise_rates(trials: int, rng: np.random.Generator) -> Iterator[dict[str, object]]:
    """The weights themselves walk at random, and their leading vector is tested."""

    def path(spike: float, size: float) -> np.ndarray:
        start = rng.standard_normal((48, 128))
        start[0, 0] += spike
        weights = start + size * rng.standard_normal((40, *start.shape)).cumsum(axis=0)
        return (np.linalg.eigh(weights @ weights.mT)[1][..., -1:].mT @ weights)[:, 0]

    for name, spike, size in (("spike", 30, 0.03), ("bulk", 0, 0.03), ("bulk", 0, 0.1)):
        p_values = p_values_of(path(spike, size) for _ in range(trials))
        data = f"weight noise {size}, {name}"
        yield rate("flipped", data, 0.05, p_values.flipped <= 0.05)
        yield rate("hardest", data, 0.05, p_values.max(axis=1) <= 0.05)
        others = p_values.drop(columns="flipped")
        yield rate("hardest but for flipped", data, 0.05, others.max(axis=1) <= 0.05)


def sign_flip_rates(trials: int, rng: np.random.Generator) -> Iterator[dict[str, object]]:
    for size in (10, 512):
        scales = np.outer(ANGLES, 1 / np.arange(1, size + 1))
        paths = (np.cumsum(scales * rng.standard_t(4, scales.shape), axis=0) for _ in range(trials))
        tests = (specdyn.sign_flip_baseline(path, WALKS, seed) for seed, path in enumerate(paths))
        rejected = np.array([test.p_value <= 0.05 for test in tests])
        yield rate("sign flip", f"uneven heavy-tailed steps, p = {size}", 0.05, rejected)


def spike_rates(trials: int) -> Iterator[dict[str, object]]:
    def has_spike(shape: tuple[int, int], fill) -> np.ndarray:
        batches = (
            nn.ParameterList(fill(torch.empty(shape)) for _ in part)
            for part in torch.arange(trials).split(100)
        )
        return np.concatenate([specdyn.spectral_metrics(b).spikes[:, 0] > 0 for b in batches])

    for shape in SHAPES:
        for name, fill in ENTRIES.items():
            yield rate("spikes", f"{name} {shape[0]}×{shape[1]}", 0.01, has_spike(shape, fill))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("--results", type=Path, default="data/results")
    parser.add_argument(
        "--trials", type=int, default=400, help="of spheres; 5 times that of others"
    )
    args = parser.parse_args(argv)
    rng, many = np.random.default_rng(0), 5 * args.trials
    torch.manual_seed(0)
    rows = [*sphere_rates(args.trials, rng), *weight_noise_rates(args.trials, rng)]
    rows += [*sign_flip_rates(many, rng), *spike_rates(many)]
    args.results.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(
        args.results / "false_positives.csv", index=False, float_format="%.4g"
    )


if __name__ == "__main__":
    main()
