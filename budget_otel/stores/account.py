"""What stores work on: accounts, their tallies, holds and denials."""

from collections import defaultdict
from typing import NamedTuple

from budget_otel.policy import Policy
from budget_otel.usage import Amounts


class Hold(NamedTuple):
    """The worst case of a request in flight. It replaces any earlier hold with its id."""

    id: str
    #: Empty, to release the hold.
    amounts: Amounts
    #: The least that the request could be sent with. Shadow accounts are checked against this.
    least: Amounts


class Tally:
    """An account's counts."""

    __slots__ = ("held", "holds", "repeats", "suspect", "used")

    def __init__(self) -> None:
        self.used: defaultdict[str, int] = defaultdict(int)
        #: The sum of the holds. A shadow account has none; there it takes back, as negative amounts,
        #: the calls that would have been refused, so that used + held is what enforcement would count.
        self.held: defaultdict[str, int] = defaultdict(int)
        self.holds: dict[str, Amounts] = {}
        self.repeats: dict[str, int] = {}
        #: Whether a limit may have been overrun by a charge that was not checked.
        self.suspect = False


class Account:
    """One budget's limits over one tally."""

    __slots__ = (
        "all_tools",
        "closed",
        "deadline",
        "key",
        "limits",
        "marks",
        "opened",
        "policy",
        "repeats",
        "shadow",
        "tally",
        "tools_off",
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
        #: Set once a tool has been refused by a limit that all tools share.
        self.tools_off = False
        self.opened = opened
        self.closed: float | None = None
        self.deadline = None if policy.seconds is None else opened + policy.seconds
        self.tally = Tally()


class Denial(NamedTuple):
    """A limit that a call does not fit."""

    account: Account
    counter: str
    allowed: float
    used: float
