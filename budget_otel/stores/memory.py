"""The default store. A run owns its tallies, so nothing is evicted, and nothing outlives the run."""

import os
import threading
from collections.abc import Callable, Sequence

from budget_otel.stores import ledger
from budget_otel.stores.account import Account, Denial, Hold
from budget_otel.usage import Amounts


class MemoryStore:
    blocking = False

    def __init__(self) -> None:
        # Re-entrant, because the garbage collector may settle a dropped stream at any point.
        self._lock = threading.RLock()
        self._copied = False

    def admit(
        self, accounts: Sequence[Account], amounts: Amounts, repeat: str | None, hold: Hold | None
    ) -> Sequence[Denial]:
        if self._copied:
            raise RuntimeError(
                "This run was opened before the process forked, and its counts are in the parent's memory. "
                'Share them with setup(store="sqlite:///budgets.db"), or start the process outside the run.'
            )
        with self._lock:
            return ledger.admit(accounts, amounts, repeat, hold)

    def settle(self, accounts: Sequence[Account], amounts: Amounts, hold: Hold | None) -> None:
        with self._lock:
            ledger.settle(accounts, amounts, hold)

    def read(self, accounts: Sequence[Account]) -> None:
        """The tallies are the store."""

    def reset(self, account: Account) -> None:
        with self._lock:
            ledger.reset(account)

    def soon(self, work: Callable[[], object]) -> None:
        work()


_current = MemoryStore()


def current() -> MemoryStore:
    """This process's own memory store."""
    return _current


def _after_fork() -> None:
    global _current
    _current._lock = threading.RLock()
    _current._copied = True
    _current = MemoryStore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
