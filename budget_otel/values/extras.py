"""The error for an optional dependency that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This needs the {extra!r} extra: install 'budget-otel[{extra}]' ({error})"
        ) from error
