"""Side-by-side timing, shared by the benchmarks."""

import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from threadpoolctl import threadpool_info

_SETTLE_SECONDS = 0.2  # idle BLAS and OpenMP threads spin for a while, and would slow the next way


def median_seconds(
    ways: Mapping[str, Callable[[], object]],
    rounds: int,
    budget: float = 20,
    results: dict | None = None,
) -> dict[str, float]:
    """Time the ways in turn, so that a noisy machine affects all alike.

    The first round is a warm-up. A way sits out once it has used `budget` seconds, and one that
    does so in the warm-up is reported by that. `results` receives what each way last returned.
    """
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + rounds):
        for name, way in ways.items():
            if sum(times[name]) < budget:
                time.sleep(_SETTLE_SECONDS)
                start = time.perf_counter()
                result = way()
                times[name].append(time.perf_counter() - start)
                if results is not None:
                    results[name] = result
    return {name: statistics.median(taken[1:] or taken) for name, taken in times.items()}


def peak_megabytes(function: Callable[..., object], *arguments: object) -> tuple[object, float]:
    """A function's result, from a new process, and the most memory that process held."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as fresh:
        return fresh.submit(_with_peak, function, *arguments).result()


def _with_peak(function: Callable[..., object], *arguments: object) -> tuple[object, float]:
    result = function(*arguments)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def print_machine() -> None:
    blas = {
        f"{library['internal_api']} {library['version']} ({library.get('architecture')})"
        for library in threadpool_info()
        if library["user_api"] == "blas"
    }
    print(f"{os.cpu_count()} cores, {platform.machine()}; BLAS: {', '.join(sorted(blas))}\n")


def print_header(*headings: str) -> None:
    print_row(*headings)
    print_row(*["---"] * len(headings))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
