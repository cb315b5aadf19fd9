"""Names of budgets and tools: how they are checked, and which tools exist."""

import difflib
import logging
from collections.abc import Iterable

MAX_NAME = 256
#: Stands in for the names past a bound.
OVERFLOW = "__other__"
_MAX_KNOWN = 10_000

#: The attribute under which a wrapped function carries its `Tool`.
MARK = "__budget_tool__"

_log = logging.getLogger("budget_otel")
_known: set[str] = set()
_reported: set[tuple[str, str]] = set()


def checked(field: str, name: object) -> str:
    """Check a name that a developer gave."""
    if not isinstance(name, str):
        raise TypeError(f"{field} must be a string, got {type(name).__name__}")
    if not 0 < len(name) <= MAX_NAME:
        raise ValueError(f"{field} must have 1 to {MAX_NAME} characters, got {len(name)}")
    return name


def printable(text: str) -> str:
    """Text that is safe to encode: one lone surrogate would break a whole scrape or export."""
    return text.encode("utf-8", "backslashreplace").decode()


def tidy(name: object) -> str:
    """A name that a model or a caller chose, made safe for counters, labels and spans."""
    return printable(str(name)[:MAX_NAME])


def of_tool(tool: object) -> object:
    """The name that a function, or a framework's tool object, is charged under."""
    if isinstance(tool, str):
        return tool
    wrapped = getattr(tool, MARK, None) or getattr(getattr(tool, "func", None), MARK, None)
    name = getattr(wrapped or tool, "name", None)
    return name if isinstance(name, str) else getattr(tool, "__name__", tool)


def know(tool: str) -> None:
    """Note that a tool of this name exists."""
    if len(_known) < _MAX_KNOWN:
        _known.add(tool)


def report_unknown(budget: str, tools: Iterable[str]) -> None:
    """Log, once each, the `per_tool` names that match no tool."""
    for tool in tools:
        if tool in _known or (budget, tool) in _reported or max(len(_known), len(_reported)) >= _MAX_KNOWN:
            continue
        _reported.add((budget, tool))
        nearest = difflib.get_close_matches(tool, list(_known), n=1, cutoff=0)
        fix = f"The nearest is {nearest[0]!r}." if nearest else "Wrap the tool with @traced_budget."
        _log.warning(
            "Budget %r has a per_tool limit for %r, but no tool has that name. %s", budget, tool, fix
        )
