"""Errors that users can cause, and the warnings specdyn gives."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class SpecdynError(Exception):
    """Base of every error that bad input can cause."""


class StoreError(SpecdynError):
    """A run cannot be created, opened, read or written."""


class MissingExtraError(SpecdynError, ImportError):
    """An optional dependency is not installed."""


class UndefinedFitError(SpecdynError):
    """The data allow no such fit, for example because there are too few steps."""


class UnknownLayerError(SpecdynError, LookupError):
    """A layer name or pattern matches nothing."""

    @classmethod
    def among(cls, name: object, known: Iterable[str]) -> "UnknownLayerError":
        """The error for `name`, suggesting the nearest of the `known` names."""
        known = list(known)
        near = difflib.get_close_matches(str(name), known, n=5, cutoff=0.5)
        hint = f"near names: {listing(near)}" if near else f"the layers are: {listing(known)}"
        return cls(f"no layer matches {name!r}; {hint}")


class SpecdynWarning(UserWarning):
    """Something was left out or is undefined, and the work went on."""


@contextmanager
def about_layer(name: str | None) -> Iterator[None]:
    """Name the layer in any error that the block raises."""
    try:
        yield
    except SpecdynError as error:
        if name is not None:
            error.args = (f"layer {name!r}: {error}",)
        raise


def listing(items: Sequence[object], most: int = 8) -> str:
    """Items for a one-line message.

    >>> listing(range(5), most=3)
    '0, 1, 2 and 2 more'
    """
    shown = ", ".join(map(str, items[:most])) or "none"
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def printable(text: object) -> str:
    r"""A user's text with its control characters spelt out.

    >>> print(printable("a\nb"))
    a\nb
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
