"""Where accounts are kept."""

from collections.abc import Callable, Sequence
from typing import Protocol

from budget_otel.stores.account import Account, Denial, Hold
from budget_otel.values.usage import Amounts

#: A closed run stays chargeable for at least this many seconds.
RETENTION = 3600.0
#: The key of a run that baggage named while the store could not be asked about it.
UNRESOLVED = "unresolved"


class StoreError(RuntimeError):
    """The store could not do what it was asked. The text is safe to show to a model."""


class Published(Protocol):
    """An open run, as a store sees it."""

    id: str

    def _record(self) -> str:
        """What another process needs to join it."""

    def _kept_accounts(self) -> Sequence[Account]:
        """The accounts that must not expire while it is open."""


class Store(Protocol):
    """Every method is one atomic step over all the accounts given, and leaves their tallies fresh."""

    #: Whether a method can wait on I/O, so that async callers must call it from another thread.
    blocking: bool
    #: Whether it was chosen on purpose, which windows require.
    chosen: bool
    #: Whether its counts are really in another process, as they are after a fork.
    copied: bool

    def admit(
        self, accounts: Sequence[Account], amounts: Amounts, repeat: str | None, hold: Hold | None
    ) -> Sequence[Denial]:
        """Check and charge, as `ledger.admit` does. A failure of the store is a denial."""

    def settle(self, accounts: Sequence[Account], amounts: Amounts, hold: Hold | None) -> None:
        """Charge without checking, as `ledger.settle` does. After a failure it is tried again later."""

    def read(self, accounts: Sequence[Account], *, strict: bool = False) -> None:
        """Refresh the tallies. After a failure they stay as last seen, or with `strict` it raises."""

    def reset(self, account: Account) -> None:
        """Forget an account's charges."""

    def soon(self, work: Callable[[], object]) -> None:
        """Do work on this store without blocking an event loop, before this process's next admission."""

    def publish(self, run: Published) -> None:
        """Let other processes join a run, and keep it from expiring."""

    def withdraw(self, run: Published, *, joinable: bool) -> None:
        """Let a closed run expire. `joinable` says that this process joins runs itself."""

    def lookup(self, run_id: str) -> tuple[str, float] | None:
        """A published run's record, and the seconds since that was written."""

    def close(self) -> None:
        """Send what is waiting, and let go of connections. A later call connects again."""
