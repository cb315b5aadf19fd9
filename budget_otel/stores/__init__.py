"""Where accounts are kept."""

from collections.abc import Callable, Sequence
from typing import Protocol

from budget_otel.stores.account import Account, Denial, Hold
from budget_otel.usage import Amounts


class Store(Protocol):
    """Every method is one atomic step over all the accounts given, and leaves their tallies fresh."""

    #: Whether a method can wait on I/O, so that async callers must call it from another thread.
    blocking: bool

    def admit(
        self, accounts: Sequence[Account], amounts: Amounts, repeat: str | None, hold: Hold | None
    ) -> Sequence[Denial]:
        """Check and charge, as `ledger.admit` does."""

    def settle(self, accounts: Sequence[Account], amounts: Amounts, hold: Hold | None) -> None:
        """Charge without checking, as `ledger.settle` does."""

    def read(self, accounts: Sequence[Account]) -> None:
        """Refresh the tallies."""

    def reset(self, account: Account) -> None:
        """Forget an account's charges."""

    def soon(self, work: Callable[[], object]) -> None:
        """Do work on this store without blocking the caller, before this process's next admission."""
