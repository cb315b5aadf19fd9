"""Spans and metrics. A failure in here costs telemetry only."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_log = logging.getLogger("budget_otel")
_seen: set[type] = set()


def failed(error: Exception) -> None:
    """Log the first failure of each type. Its text may quote a span's content, so it is left out."""
    if type(error) not in _seen:
        _seen.add(type(error))
        _log.warning("Telemetry failed with %s. Limits are still enforced.", type(error).__name__)


def guarded(function: Callable[P, T]) -> Callable[P, T | None]:
    """Keep a function's failures from its caller."""

    @functools.wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            failed(error)
            return None

    return guard
