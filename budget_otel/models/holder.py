"""Takes a request's hold: lowers its cap, waits for other holds, or finds that it cannot be paid for."""

import random
from collections.abc import Generator, Sequence
from contextvars import ContextVar
from time import monotonic

from budget_otel import gate
from budget_otel.models.ask import USEFUL_REPLY, Ask
from budget_otel.models.charge import Charge
from budget_otel.models.worst_case import HELD, WorstCase
from budget_otel.stores.account import Account, Denial, Hold, refuses
from budget_otel.values.usage import Amounts

MAX_WAIT = 30.0

#: The requests of this task or thread that may still have a hold.
_begun_here: ContextVar[tuple[Charge, ...]] = ContextVar("budget_otel.begun_here", default=())


class Holder:
    """Make it in the caller's own task or thread. `take` may then run in another."""

    def __init__(self, charge: Charge, ask: Ask) -> None:
        self._callers = [each for each in _begun_here.get() if each.held]
        _begun_here.set((*self._callers, charge))
        self._charge = charge
        self._asked, self._highest = ask.reply_bounds()
        self._cap = self._asked
        self.useful = min(max(USEFUL_REPLY, ask.lowest_cap), self._asked) if ask.can_clamp else self._asked

    @property
    def clamp(self) -> int | None:
        """The lower output cap that the request was admitted with."""
        return self._cap if self._cap < self._asked else None

    def take(
        self, amounts: Amounts, worst: WorstCase | None, wait_until: float
    ) -> Generator[float, None, Sequence[Denial]]:
        """Yields each pause that it needs. Returns the gate's denials, or those that stand for them."""
        charge, accounts, pause = self._charge, self._charge.accounts, 0.002
        while True:
            hold = (
                Hold(charge.hold_id, worst.amounts(self._cap), worst.amounts(self.useful)) if worst else None
            )
            denials = gate.admit(charge.run, accounts, amounts, None, hold)
            if not refuses(denials):
                charge.held = hold.amounts if hold else {}
                return denials
            firm = [denial for denial in denials if denial.counter not in HELD]
            if firm or worst is None or "usd" in amounts:
                return firm or denials
            room, tightest = worst.affordable(accounts, self._held_by_caller)
            if self.useful <= self._cap <= room:  # Only holds that others will release are in the way.
                if (left := wait_until - monotonic()) > 0:
                    yield min(pause * random.uniform(0.5, 1), left)
                    pause = min(pause * 2, 0.05)
                    continue
                room, tightest = worst.affordable(accounts, _held_by_all)
            if room < self.useful:
                return [tightest] if tightest else denials
            if room < self._cap:
                self._cap = int(min(room, self._highest))

    def _held_by_caller(self, account: Account, counter: str) -> int:
        """Waiting for these holds would deadlock."""
        return sum(each.held.get(counter, 0) for each in self._callers if account in each.accounts)


def _held_by_all(account: Account, counter: str) -> int:
    return account.tally.held.get(counter, 0)
