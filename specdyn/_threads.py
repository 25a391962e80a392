"""Run independent jobs side by side, each on one BLAS thread.

NumPy, SciPy and torch each bring a thread pool, and the pools fight when calls alternate. One
job to a core, with BLAS held to one thread, avoids that.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the libraries are listed)
from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

# BLAS limits belong to the process: overlapping callers would restore each other's.
_limit_lock = threading.RLock()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def allowed_threads() -> int:
    """The threads BLAS may use, which follows the CPU affinity and `OMP_NUM_THREADS`."""
    return min((library["num_threads"] for library in _blas().info()), default=1)


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    with _limit_lock, _blas().limit(limits=count):
        yield


def run_jobs(jobs: Sequence[Callable[[], Result]], workers: int) -> list[Result]:
    """The jobs' results, in order. No thread outlives the call, so forking stays safe."""
    with blas_threads(1):
        if workers == 1 or len(jobs) <= 1:
            return [job() for job in jobs]
        with ThreadPoolExecutor(workers, thread_name_prefix="specdyn") as pool:
            return list(pool.map(lambda job: job(), jobs))
