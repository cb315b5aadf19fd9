"""What stores work on: accounts, their tallies, holds and denials."""

import json
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

from budget_otel.values.limits import Policy
from budget_otel.values.usage import COUNTERS, Amounts

#: Every tally has these counters, so that they can be read without a check.
NOTHING = dict.fromkeys(COUNTERS, 0)
_SELDOM_USED = ("excused", "holds", "leases", "gone", "lost")


class Hold(NamedTuple):
    """The worst case of a request in flight. It replaces any earlier hold with its id."""

    id: str
    #: Empty, to release the hold.
    amounts: Amounts
    #: The least that the request could be sent with. Shadow accounts are checked against this.
    least: Amounts


class Tally:
    """An account's counts. Times are in milliseconds since the epoch, on the store's clock."""

    __slots__ = (
        "born",
        "ends",
        "excused",
        "gone",
        "held",
        "holds",
        "leases",
        "lost",
        "repeats",
        "suspect",
        "used",
        "version",
    )

    def __init__(self) -> None:
        self.used = NOTHING.copy()
        #: What a shadow budget was charged for calls that enforcement would have refused.
        self.excused: dict[str, int] = {}
        #: The sum of the holds.
        self.held: dict[str, int] = {}
        self.holds: dict[str, Amounts] = {}
        #: When each hold's holder is presumed dead. Only a shared store has leases.
        self.leases: dict[str, int] = {}
        #: Holds that ended unsettled: with what they were charged, or with nothing if their window passed.
        self.gone: dict[str, Amounts] = {}
        self.repeats: dict[str, int] = {}
        #: When the window ends, or 0 if none has begun.
        self.ends = 0
        #: When a shared store first wrote it, and how often since. If either goes astray, data was lost.
        self.born = self.version = 0
        #: What has been put back from earlier tallies that the store lost, by their `born`.
        self.lost: dict[str, Amounts] = {}
        #: Whether a limit may have been overrun by a charge that was not checked.
        self.suspect = False

    def dumps(self) -> str:
        """The stored form, which leaves out what is empty. Repeats are many, and are stored apart."""
        counts = {
            name: {k: n for k, n in getattr(self, name).copy().items() if n} for name in ("used", "held")
        }
        rest = {name: getattr(self, name) for name in ("born", "version", "ends", *_SELDOM_USED)}
        return json.dumps({name: value for name, value in (counts | rest).items() if value or name == "used"})

    @classmethod
    def loads(cls, text: str) -> "Tally":
        return cls.of(json.loads(text))

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Tally":
        tally = cls()
        tally.born, tally.version = stored.get("born", 0), stored.get("version", 0)
        tally.ends, tally.suspect = stored.get("ends", 0), True
        tally.used.update(_whole(stored["used"]))
        if "held" in stored:
            tally.held.update(_whole(stored["held"]))
        for name in stored.keys() & _SELDOM_USED:
            flat = name in ("excused", "leases")
            setattr(
                tally, name, _whole(stored[name]) if flat else {k: _whole(v) for k, v in stored[name].items()}
            )
        return tally


def _whole(amounts: dict[str, Any]) -> dict[str, int]:
    return {counter: int(n) for counter, n in amounts.items()}  # Redis keeps large amounts as strings.


class Account:
    """One budget's limits over one tally."""

    __slots__ = (
        "all_tools",
        "closed",
        "confirmed",
        "cut_short",
        "deadline",
        "encoded",
        "key",
        "limits",
        "marks",
        "opened",
        "policy",
        "repeats",
        "shadow",
        "tally",
        "tools_off",
        "window",
    )

    def __init__(self, key: str, policy: Policy, opened: float, *, all_tools: bool = True) -> None:
        self.key = key
        self.policy = policy
        self.limits = policy._limits
        self.repeats = policy.repeats
        self.shadow = policy.shadow
        #: The warnings that have not been given yet.
        self.marks = dict(policy._marks)
        #: False for a budget that was given to some tools only.
        self.all_tools = all_tools
        #: Once a tool has been refused by a limit that all tools share: the end of the window then, or 0.
        self.tools_off: int | None = None
        self.cut_short = False
        self.window = policy._window
        self.opened = opened
        self.closed: float | None = None
        self.deadline = None if policy.seconds is None else opened + policy.seconds
        self.tally = Tally()
        #: The tally as a shared store last sent it, and that store's own form of the limits.
        self.confirmed = self.tally
        self.encoded: str | None = None

    def elapsed(self) -> float:
        return (self.closed or monotonic()) - self.opened


class Denial(NamedTuple):
    """A limit that a call does not fit."""

    account: Account
    counter: str
    allowed: float
    used: float
    #: Why the store failed, where `counter` is "store".
    reason: str = ""


def refuses(denials: Sequence[Denial]) -> bool:
    """A call's denials are all enforced, or all shadow: then it was admitted."""
    return bool(denials) and not denials[0].account.shadow
