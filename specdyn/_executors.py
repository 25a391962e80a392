"""Jobs in order, in this process or on an executor such as a Dask client."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from specdyn.errors import SpecdynError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_PENDING = 256  # finished results wait in memory for the earlier ones


def in_order(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    executor: Any = None,
    progress: Callable[[int], object] | None = None,
) -> Iterator[Result]:
    """Each item's result, as soon as it and those before it are done."""
    for result in map(function, items) if executor is None else _on(executor, function, items):
        yield result
        if progress:
            progress(1)


def _on(
    executor: Any, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    if hasattr(executor, "get_executor"):  # by default, Dask takes equal calls for one
        executor = executor.get_executor(pure=False)
    if not hasattr(executor, "submit"):
        raise SpecdynError(f"executor must be a Dask Client or have `submit`, unlike {executor!r}")
    pending: deque[Any] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) >= _MOST_PENDING:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
