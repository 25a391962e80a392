"""Iterate a batch of problems, each until it has converged."""

from collections.abc import Callable

import numpy as np

Arrays = tuple[np.ndarray, ...]


def converge(
    update: Callable[..., tuple[Arrays, np.ndarray]], fixed: Arrays, state: Arrays, limit: int
) -> Arrays:
    """Repeat `state, done = update(*fixed, *state)`, with the batch on every array's first axis.

    Each problem's result is its state when it was first done, or at the limit, so it does not
    depend on the rest of the batch.
    """
    results = tuple(np.array(part) for part in state)
    positions = np.arange(len(state[0]))
    running = np.ones(len(positions), bool)
    for iteration in range(limit):
        state, done = update(*fixed, *state)
        ending = running & (done | (iteration == limit - 1))
        if not ending.any():
            continue
        for result, part in zip(results, state, strict=True):
            result[positions[ending]] = part[ending]
        running &= ~ending
        if not running.any():
            break
        if 2 * running.sum() <= len(running):  # dropping rows copies them, so do it seldom
            fixed, state = (tuple(part[running] for part in parts) for parts in (fixed, state))
            positions, running = positions[running], running[running]
    return results
