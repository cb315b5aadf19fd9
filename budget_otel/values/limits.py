"""A budget's limits as a checked, immutable value."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple

from budget_otel.values import names
from budget_otel.values.usage import COUNTERS, TOOL, Amounts, Dollars, count, dollars, money
from budget_otel.values.windows import Window, stored


class Terms(NamedTuple):
    """What follows from a budget's values, in the form that the package uses."""

    label: str
    #: The limits by counter, broadest first.
    limits: Amounts
    #: The amounts at which each limit warns.
    marks: Mapping[str, float]
    window: str | int | None
    #: Whether it has any limit that it enforces.
    refuses: bool
    bounds_models: bool
    #: Whether it must see each model request before that is sent.
    governs_requests: bool


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """The values of a `Budget`."""

    name: str
    _: KW_ONLY
    tool_calls: int | None = None
    per_tool: Mapping[Any, int] | None = None
    repeats: int | None = None
    model_calls: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    tokens: int | None = None
    usd: Dollars | None = None
    seconds: float | None = None
    parallel_tools: bool = True
    warn_at: float | None = 0.8
    shadow: bool = False
    message: str | None = None
    window: Window | None = None
    remind: bool = False

    terms: Terms = field(init=False)

    def __post_init__(self) -> None:
        put = partial(object.__setattr__, self)
        label = names.printable(names.checked("name", self.name))
        limits = {
            counter: (money if counter == "usd" else count)(counter, value)
            for counter in COUNTERS
            if (value := getattr(self, counter)) is not None
        }
        if "usd" in limits:
            put("usd", dollars(limits["usd"]))
        if self.per_tool is not None:
            per_tool = _per_tool(self.per_tool)
            put("per_tool", MappingProxyType(per_tool))
            limits.update({TOOL + tool: n for tool, n in per_tool.items()})
        if self.repeats is not None:
            count("repeats", self.repeats)
        if self.seconds is not None:
            put("seconds", _real("seconds", self.seconds))
        for flag in ("parallel_tools", "shadow", "remind"):
            if not isinstance(getattr(self, flag), bool):
                raise TypeError(f"{flag} must be True or False, got {getattr(self, flag)!r}")
        if self.message is not None and not (isinstance(self.message, str) and self.message):
            raise TypeError(f"message must be a non-empty string, got {self.message!r}")
        window = None if self.window is None else stored(self.window)
        if self.window is not None and (self.seconds, self.repeats) != (None, None):
            raise ValueError(
                "A budget with a window takes no seconds or repeats: put those on a run inside it"
            )
        bounds_models = any(counter in limits for counter in COUNTERS if counter != "tool_calls")
        governs = bounds_models or self.seconds is not None or not self.parallel_tools
        refuses = not self.shadow and bool(limits or (self.seconds, self.repeats) != (None, None))
        put(
            "terms",
            Terms(label, limits, self._warning_marks(limits), window, refuses, bounds_models, governs),
        )

    def _warning_marks(self, limits: Amounts) -> dict[str, float]:
        if self.warn_at is None:
            return {}
        if not 0 < _real("warn_at", self.warn_at) <= 1:
            raise ValueError(f"warn_at must be above 0 and at most 1, or None, got {self.warn_at!r}")
        top, bottom = _ratio(self.warn_at)
        marks: dict[str, float] = {name: -(-n * top // bottom) for name, n in limits.items() if n}
        if self.seconds:
            marks["seconds"] = self.seconds * top / bottom
        if self.repeats:
            marks["repeats"] = max(2, -(-self.repeats * top // bottom))  # A first call repeats nothing.
        return marks

    def __eq__(self, other: object) -> bool:
        return self.name == other.name if isinstance(other, Policy) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), self.name, **options_of(self)), ()

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in options_of(self).items())
        return f"{type(self).__name__}({self.name!r}{options})"


def options_of(policy: Policy) -> dict[str, Any]:
    """The keyword arguments that would build a policy again."""
    given = {f.name: v for f in fields(policy) if f.init and (v := getattr(policy, f.name)) != f.default}
    del given["name"]
    return {name: dict(v) if name == "per_tool" else v for name, v in given.items()}


@lru_cache(maxsize=32)
def _ratio(share: float) -> tuple[int, int]:
    # As floats, 0.7 * 10 is above 7.
    return Fraction(str(share)).as_integer_ratio()


def _real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (math.isfinite(value) and value >= 0):
        raise ValueError(f"{name} must be finite and not negative, got {value!r}")
    return value if isinstance(value, int) else float(value)


def _per_tool(given: object) -> dict[str, int]:
    if not isinstance(given, Mapping):
        raise TypeError(f'per_tool must be a mapping, such as {{"search": 2}}, got {type(given).__name__}')
    limits: dict[str, int] = {}
    for tool, limit in given.items():
        name = names.printable(names.checked("a per_tool key (a name or a function)", names.of_tool(tool)))
        if name in limits:
            raise ValueError(f"per_tool names {name!r} twice: keep one entry")
        limits[name] = count(f"per_tool[{name!r}]", limit)
    return limits


#: The policy of the run that a call gets when it is made outside any.
UNSCOPED = Policy("unscoped")
