"""What a shared store is asked to do, and the terms that every such store keeps to."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from budget_otel.stores import RETENTION, StoreError
from budget_otel.stores.account import Account, Hold
from budget_otel.values.usage import Amounts

#: The version of what is stored. A store that holds a newer one is refused.
LAYOUT = 1
#: Seconds: how long a hold outlives its holder, and how often an open run's keys are renewed.
LEASE = 60.0
RENEWAL = 300.0


class Step(NamedTuple):
    """One atomic step of the ledger."""

    action: Literal["admit", "settle", "read", "reset", "renew"]
    accounts: Sequence[Account]
    amounts: Amounts = MappingProxyType({})
    repeat: str | None = None
    hold: Hold | None = None
    #: The thread that took the step, and its number there. A step is applied once, however often it is sent.
    serial: tuple[str, int] | None = None


class Rejected(StoreError):
    """The store answered, but will never take this: trying again is no use."""


def newer_layout() -> Rejected:
    return Rejected(f"its data was written by a newer budget_otel (this one reads layout {LAYOUT}): upgrade")


def lifetime() -> int:
    """How long, in milliseconds, keys live after they were last written or renewed."""
    return int(1000 * (RETENTION + 2 * RENEWAL))


def lease() -> int:
    return int(1000 * LEASE)
