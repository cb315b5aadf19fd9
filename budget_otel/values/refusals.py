"""A refusal: the record, the exception, and the words that the model reads."""

import functools
from dataclasses import dataclass
from typing import Any

from budget_otel.values.usage import Number


@dataclass(frozen=True, slots=True)
class Refusal:
    """One entry of `run.refusals`. With `shadow`, the call went ahead all the same."""

    budget: str
    limit: str
    allowed: Number
    used: Number
    message: str
    #: The tool or the model that was called.
    name: str
    shadow: bool = False


@dataclass(frozen=True, slots=True)
class Cut:
    """One entry of `run.cuts`: something that a limit changed, or with `shadow` would have."""

    budget: str
    limit: str
    #: "refused", "last_answer", "truncated" or "trimmed".
    reason: str
    shadow: bool = False


class BudgetExceeded(RuntimeError):
    """A call was refused. `str()` is written for the model: send it back as the tool's result."""

    def __init__(self, message: str, *, budget: str, limit: str, allowed: Number, used: Number) -> None:
        super().__init__(message)
        self.budget = budget
        self.limit = limit
        self.allowed = allowed
        self.used = used

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        # An SDK's subclass travels as the plain class, so that the receiver needs no SDK.
        return _rebuilt, (str(self), self.budget, self.limit, self.allowed, self.used)


def _rebuilt(message: str, budget: str, limit: str, allowed: Number, used: Number) -> BudgetExceeded:
    return BudgetExceeded(message, budget=budget, limit=limit, allowed=allowed, used=used)


def error_for(refusal: Refusal, *mixins: type[Exception] | None) -> BudgetExceeded:
    """The exception for a refusal. It is also an instance of each of `mixins`."""
    given: Any = mixins
    kind = _combined(given)
    return kind(
        refusal.message,
        budget=refusal.budget,
        limit=refusal.limit,
        allowed=refusal.allowed,
        used=refusal.used,
    )


@functools.cache
def _combined(given: tuple[type[Exception] | None, ...]) -> type[BudgetExceeded]:
    mixins = [mixin for mixin in dict.fromkeys(given) if mixin is not None]

    def __init__(self: BudgetExceeded, message: str, **details: Any) -> None:
        for mixin in mixins:
            mixin.__init__(self, message)
        BudgetExceeded.__init__(self, message, **details)

    return (
        type("BudgetExceeded", (BudgetExceeded, *mixins), {"__init__": __init__})
        if mixins
        else BudgetExceeded
    )


class Mistake(RuntimeError):
    """A model request cannot be made as the program is written, so trying it again is no use."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Mistake, self.args

    def also(self, *mixins: type[Exception]) -> "Mistake":
        """The same error, as an instance of each of `mixins` too."""
        error: Mistake = type("Mistake", (Mistake, *mixins), {})(*self.args)
        return error


def refusal_in(error: BaseException | None) -> BudgetExceeded | None:
    """The refusal that a library has wrapped in an error of its own."""
    for _ in range(20):  # A chain can loop.
        if error is None or isinstance(error, BudgetExceeded):
            return error
        error = error.__cause__ or error.__context__
    return None


def size(limit: str, allowed: Number, tool: str = "") -> str:
    """A limit in words, such as "4 tool calls"."""
    if limit == "usd":
        return f"${allowed:f} of spend"
    s = "" if allowed == 1 else "s"
    if limit == "per_tool":
        return f"{allowed} call{s} to {tool}"
    if limit == "repeats":
        return f"{allowed} call{s} to {tool} with the same arguments"
    return f"{allowed} {limit.replace('_', ' ').removesuffix('s')}{s}"


def wording(budget: str, limit: str, allowed: Number, tool: str, *, scope: str, all_tools: bool) -> str:
    """The limit, its size and its scope, then what the model should do."""
    if all_tools:
        advice = "Stop calling tools and answer from what you already have."
    elif limit == "repeats":
        advice = "Do not repeat this call. Use its earlier result, or answer from what you already have."
    else:
        advice = "Do not call this tool again. Use another tool, or answer from what you already have."
    return f'Refused: the "{budget}" budget allows {size(limit, allowed, tool)} ({limit}) {scope}. {advice}'


#: Added to a refusal by a run that has closed.
HAS_CLOSED = (
    " That run has closed. If this work is no part of it, give it a run of its own (with its own key, if "
    "the budget takes one), or start its worker inside `with detached():`."
)


def busy(budget: str, limit: str) -> str:
    return (
        f'Refused: the "{budget}" budget is busy. What is left of it ({limit}) is held by requests in '
        "flight. Try again when they have finished."
    )


def needs(limit: str, needed: Number) -> str:
    return f" This request needs a limit of at least {size(limit, needed)}."


def unavailable(reason: str) -> str:
    return (
        f"Refused: the budget store could not check this call, because {reason}. "
        "Stop calling tools and answer from what you already have."
    )
