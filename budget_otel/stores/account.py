"""What stores work on: accounts, their tallies, holds and denials."""

import json
from collections.abc import Sequence
from copy import copy
from time import monotonic
from typing import Any, NamedTuple

from budget_otel.values.limits import Policy
from budget_otel.values.usage import COUNTERS, Amounts

#: Every tally has these counters, so that they can be read without a check.
NOTHING = dict.fromkeys(COUNTERS, 0)
BUSY = "busy"
_PLAIN_FIELDS = ("born", "version", "began", "ends", "epoch", "past", "due")


class Hold(NamedTuple):
    """The worst case of a request in flight. In a settlement, it is what the request goes on holding."""

    id: str
    #: Empty, to release the hold.
    amounts: Amounts
    #: The least that the request could be sent with. Shadow accounts are checked against this.
    least: Amounts


class Held(NamedTuple):
    """A hold as an account keeps it."""

    amounts: Amounts
    #: When its holder is presumed dead. It is 0 in memory, and until a shared store has set it.
    lease: int
    #: The account's `epoch` when it was taken.
    epoch: int
    #: Whether its lease ended, so that it was charged in full. Its holder may yet come and replace that.
    charged: bool = False


class Tally:
    """An account's counts. Times are in milliseconds since the epoch, on the store's clock."""

    __slots__ = (
        "began",
        "born",
        "due",
        "ends",
        "epoch",
        "excused",
        "held",
        "holds",
        "lost",
        "others",
        "past",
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
        #: Holds and repeats are many, so a shared store keeps them apart, and a step loads only its own.
        self.holds: dict[str, Held] = {}
        self.repeats: dict[str, int] = {}
        #: No lease ends before this.
        self.due = 0
        #: When the window was first charged, and when it ends. `ends` is 0 if none has begun.
        self.began = self.ends = 0
        #: How many windows have passed, and the `began`, `ends`, `epoch` and `used` of the last.
        self.epoch = 0
        self.past: dict[str, Any] = {}
        #: When a shared store first wrote it, and how often since. If either goes astray, data was lost.
        self.born = self.version = 0
        #: What has been put back from earlier tallies that the store lost, by their `born`.
        self.lost: dict[str, Amounts] = {}
        #: Fields that a later release has written. They are kept, so that adding one needs no new layout.
        self.others: dict[str, Any] = {}
        #: Whether a limit may have been overrun by a charge that was not checked.
        self.suspect = False

    def dumps(self) -> str:
        """The stored form, which leaves out what is empty."""
        counts = {
            name: {k: n for k, n in getattr(self, name).copy().items() if n} for name in ("used", "held")
        }
        fields = (
            counts
            | {name: getattr(self, name) for name in _PLAIN_FIELDS}
            | {"excused": self.excused, "lost": self.lost}
        )
        return json.dumps(
            {name: value for name, value in fields.items() if value or name == "used"} | self.others
        )

    @classmethod
    def loads(cls, text: str) -> "Tally":
        return cls.of(json.loads(text))

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Tally":
        tally = cls()
        tally.suspect = True
        for name, value in stored.items():
            if name in _PLAIN_FIELDS:
                setattr(tally, name, value)
            elif name in ("used", "held", "excused"):
                getattr(tally, name).update(_whole(value))
            elif name == "lost":
                tally.lost = {born: _whole(amounts) for born, amounts in value.items()}
            else:
                tally.others[name] = value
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
        "needed",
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
        self.limits = policy.terms.limits
        self.repeats = policy.repeats
        self.shadow = policy.shadow
        #: The warnings that have not been given yet.
        self.marks = dict(policy.terms.marks)
        #: False for a budget that was given to some tools only.
        self.all_tools = all_tools
        #: Once a tool has been refused by a limit that all tools share: the window's end then, and the limit.
        self.tools_off: tuple[int, str] | None = None
        #: By counter, the highest limit that a call in this process has needed.
        self.needed: dict[str, float] = {}
        self.cut_short = False
        self.window = policy.terms.window
        self.opened = opened
        self.closed: float | None = None
        self.deadline = None if policy.seconds is None else opened + policy.seconds
        self.tally = Tally()
        #: The tally as a shared store last sent it, and that store's own form of the limits.
        self.confirmed = self.tally
        self.encoded: str | None = None

    def elapsed(self) -> float:
        return (self.closed or monotonic()) - self.opened


class Narrowed(Account):
    """An account as one call sees it: the same tally, under other limits."""

    __slots__ = ("whole",)
    whole: Account

    def __init__(self, whole: Account, limits: Amounts) -> None:
        for name, value in (("whole", whole), ("limits", limits), ("encoded", None)):
            object.__setattr__(self, name, value)

    def __copy__(self) -> Account:
        account = copy(self.whole)
        account.limits, account.encoded = self.limits, None
        return account

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self if name == "encoded" else self.whole, name, value)


class Denial(NamedTuple):
    """A limit that a call does not fit."""

    account: Account
    counter: str
    allowed: float
    used: float
    #: Why the store failed, where `counter` is "store". Else `BUSY`, if only holds were in the way.
    reason: str = ""
    #: The limit under which a model request would have fitted.
    needed: int = 0


def refuses(denials: Sequence[Denial]) -> bool:
    """A call's denials are all enforced, or all shadow: then it was admitted."""
    return bool(denials) and not denials[0].account.shadow
