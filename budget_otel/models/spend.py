"""What one model request used."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

#: The name of a model that no layer has told.
UNKNOWN = "unknown"


class Model(NamedTuple):
    """A model, and what else its price depends on."""

    name: str = UNKNOWN
    provider: str | None = None
    url: str | None = None
    #: Price variants, such as (("speed", "fast"),).
    variant: tuple[tuple[str, str], ...] = ()


@dataclass(slots=True)
class Spend:
    #: All of the input, cached or not.
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    #: Other billed units, under the names that genai-prices gives them.
    extras: Mapping[str, int] = field(default_factory=dict)
    #: What the response says of itself.
    id: str | None = None
    model: str | None = None
    variant: tuple[tuple[str, str], ...] = ()
    truncated: bool = False

    def __post_init__(self) -> None:
        # Some sources leave cached tokens out of the input. It shows when they outnumber it.
        if self.input < self.cache_read + self.cache_write:
            self.input += self.cache_read + self.cache_write


def number(source: Any, *path: str) -> int:
    """A count from what a provider or an instrumentor sent, or 0 where that has none."""
    for key in path:
        source = source.get(key) if isinstance(source, dict) else None
    return int(source) if isinstance(source, int | float) and 0 < source < 2**40 else 0


def variant_of(source: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    return tuple(
        (key, value) for key in ("speed", "service_tier") if isinstance(value := source.get(key), str)
    )
