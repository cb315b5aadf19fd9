"""One thin module for each SDK or framework: translation only, no policy."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This integration needs the {extra!r} extra: pip install 'budget-otel[{extra}]' ({error})"
        ) from error
