"""The default store. A run owns its tallies, so nothing is evicted, and nothing outlives the run."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from time import monotonic

from budget_otel.stores import FORGOTTEN, RETENTION, Published, Record, Then, ledger
from budget_otel.stores.account import Account, Denial, Hold, Tally
from budget_otel.values.refusals import Mistake
from budget_otel.values.usage import Amounts

MAX_CLOSED_RUNS = 10_000

_all: weakref.WeakSet["MemoryStore"] = weakref.WeakSet()


class MemoryStore:
    is_shared = False
    url: str | None = None

    def __init__(self, chosen: bool = False) -> None:
        self.chosen = chosen
        self.copied = False
        self._mark = os.urandom(4).hex()
        # Re-entrant, because the garbage collector may settle a dropped stream at any point.
        self._lock = threading.RLock()
        self._windows: dict[str, Tally] = {}
        self._prune_at = 1000
        self._closed: deque[tuple[float, object]] = deque(maxlen=MAX_CLOSED_RUNS)
        _all.add(self)

    def admit(
        self, accounts: Sequence[Account], amounts: Amounts, repeat: str | None, hold: Hold | None
    ) -> Sequence[Denial]:
        if self.copied:
            raise Mistake(
                "This run was opened in another process, and its counts are in that one's memory. Give both "
                'processes one store, such as setup(store="sqlite:///budgets.db"), or start this one inside '
                "`with detached():`."
            )
        with self._lock:
            if self.chosen:
                self._find_windows(accounts)
            return ledger.admit(accounts, amounts, repeat, hold)

    def settle(
        self, accounts: Sequence[Account], amounts: Amounts, hold: Hold | None, then: Then, *, wait: bool
    ) -> None:
        with self._lock:
            self.read(accounts)
            ledger.settle(accounts, amounts, hold)
        then()

    def read(self, accounts: Sequence[Account], *, strict: bool = False) -> None:
        if self.chosen:
            with self._lock:
                self._find_windows(accounts)

    def reset(self, account: Account) -> None:
        with self._lock:
            self.read([account])
            ledger.reset(account)

    def _find_windows(self, accounts: Sequence[Account]) -> None:
        if len(self._windows) > self._prune_at:
            now = ledger.now()
            self._windows = {
                key: each for key, each in self._windows.items() if each.ends > now or each.holds
            }
            self._prune_at = 1000 + 2 * len(self._windows)
        for account in accounts:
            if account.window is not None:
                account.tally = self._windows.setdefault(account.key, Tally())
                ledger.roll(account, ledger.now())

    def mark(self) -> str:
        return self._mark

    def publish(self, run: Published) -> None:
        """No other process can see this store."""

    def withdraw(self, run: Published, accounts: Sequence[Account], *, joinable: bool) -> None:
        self.read(accounts)
        if joinable:  # Keep it alive, for queued work to find.
            with self._lock:
                self._closed.append((monotonic() + RETENTION, run))
                while self._closed[0][0] < monotonic():
                    self._closed.popleft()

    def lookup(self, run_id: str) -> Record | None:
        return FORGOTTEN if run_id.endswith(self._mark) else None

    def close(self) -> None:
        self._closed.clear()

    def forked(self) -> None:
        self._lock, self.copied = threading.RLock(), True


default = MemoryStore()


def _after_fork() -> None:
    global default
    for store in _all:
        store.forked()
    default = MemoryStore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
