"""The base of the stores that processes share. It decides what happens to a call when the store fails."""

import atexit
import logging
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from budget_otel.stores import UNRESOLVED, Published, StoreError, ledger
from budget_otel.stores.account import Account, Denial, Hold, Tally, refuses
from budget_otel.stores.keeper import Keeper
from budget_otel.stores.link import Link
from budget_otel.stores.step import Rejected, Step
from budget_otel.stores.waiting import on_event_loop
from budget_otel.values.usage import Amounts

MAX_WINDOWS = 10_000

_log = logging.getLogger("budget_otel")
_all: weakref.WeakSet["SharedStore"] = weakref.WeakSet()


class SharedStore:
    """A subclass gives `failures`, and the five methods that reach its store."""

    blocking = chosen = True
    copied = False
    #: What the subclass's client raises when the store fails.
    failures: tuple[type[Exception], ...]

    def __init__(self, allow_on_error: Callable[[], bool]) -> None:
        self._allow_on_error = allow_on_error
        self._start_afresh()
        _all.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._link = Link(self.apply, self.failures)
        self._keeper = Keeper(self, self._link)
        #: The last tally of recent windows, for use in an outage, and whether the store confirmed it.
        self._windows: OrderedDict[str, tuple[Tally, bool]] = OrderedDict()

    def apply(self, step: Step) -> Sequence[Denial]:
        """Take a step in the store, and call `adopt` with each account's new tally."""
        raise NotImplementedError

    def put_record(self, run_id: str, record: str) -> None:
        raise NotImplementedError

    def get_record(self, run_id: str) -> tuple[str, float] | None:
        raise NotImplementedError

    def was_wiped(self) -> bool:
        """Whether the store may have lost its data since this was last called."""
        return False

    def disconnect(self) -> None:
        raise NotImplementedError

    def admit(
        self, accounts: Sequence[Account], amounts: Amounts, repeat: str | None, hold: Hold | None
    ) -> Sequence[Denial]:
        link, serial = self._link, None
        try:
            link.catch_up()  # It may take steps of its own, so this one is numbered afterwards.
            serial = link.serial()
            apply = _unresolved if accounts and accounts[0].key == UNRESOLVED else self.apply
            denials = link.attempt(apply, Step("admit", accounts, amounts, repeat, hold, serial))
        except StoreError as error:
            return self._admit_alone(
                Step("admit", accounts, amounts, repeat, hold, serial or link.serial()), error
            )
        if hold is not None and not refuses(denials):
            self._keeper.keep_hold(hold, accounts)
        return denials

    def _admit_alone(self, step: Step, error: StoreError) -> Sequence[Denial]:
        strict = [a for a in step.accounts if not a.shadow and (a.limits or a.repeats is not None)]
        denials: Sequence[Denial]
        if strict and not self._allow_on_error():
            denials = [Denial(strict[-1], "store", 0, 0, str(error))]
        else:
            with self._lock:
                denials = ledger.admit(self._detached(step.accounts), step.amounts, step.repeat, step.hold)
            if not refuses(denials):
                self._send_later(step._replace(action="settle", hold=None), error)
                return denials
        if step.hold is not None:  # The store may yet take the hold, when it thaws.
            self._send_later(Step("settle", step.accounts, hold=Hold(step.hold.id, {}, {})), error)
        return denials

    def settle(self, accounts: Sequence[Account], amounts: Amounts, hold: Hold | None) -> None:
        if hold is not None and not hold.amounts:
            self._keeper.drop_hold(hold)
        link, serial = self._link, None
        try:
            link.catch_up()
            serial = link.serial()
            link.attempt(self.apply, Step("settle", accounts, amounts, None, hold, serial))
        except StoreError as error:
            with self._lock:
                ledger.settle(self._detached(accounts), amounts, hold)
            self._send_later(Step("settle", accounts, amounts, None, hold, serial or link.serial()), error)

    def read(self, accounts: Sequence[Account], *, strict: bool = False) -> None:
        with suppress(*() if strict else (StoreError,)):
            self._link.catch_up()
            self._link.attempt(self.apply, Step("read", accounts))

    def reset(self, account: Account) -> None:
        self._link.catch_up()
        self._link.attempt(self.apply, Step("reset", [account], serial=self._link.serial()))
        account.tally.repeats.clear()

    def soon(self, work: Callable[[], object]) -> None:
        # The garbage collector can call this in the middle of another step.
        if self._link.lane.in_store or on_event_loop():
            self._link.deferred.append(work)
            self._keeper.start(at_once=True)
        else:
            work()

    def publish(self, run: Published) -> None:
        try:
            self._link.attempt(self.put_record, run.id, run._record())
        except StoreError:
            self._keeper.keep_run(run, published=False)
        else:
            self._keeper.keep_run(run, published=True)

    def withdraw(self, run: Published, *, joinable: bool) -> None:
        self._keeper.drop_run(run)

    def lookup(self, run_id: str) -> tuple[str, float] | None:
        return self._link.attempt(self.get_record, run_id)

    def close(self) -> None:
        self._link.paused_until = 0
        with suppress(StoreError):
            self._link.catch_up(seconds=10)
        if self._link.unsent:
            _log.error("%d charges did not reach the budget store, and are lost.", len(self._link.unsent))
        self._keeper.give_up()
        self.disconnect()

    def adopt(self, account: Account, tally: Tally, repeats: Mapping[str, int]) -> None:
        with self._lock:
            # Replies reach threads in any order.
            if tally.version >= account.confirmed.version or tally.born > account.confirmed.born:
                tally.repeats = account.tally.repeats
                account.tally = account.confirmed = tally
                if account.window is not None:
                    self._remember(account)
            if repeats:
                account.tally.repeats.update(repeats)

    def _remember(self, account: Account) -> None:
        self._windows[account.key] = account.tally, account.tally is account.confirmed
        self._windows.move_to_end(account.key)
        if len(self._windows) > MAX_WINDOWS:
            self._windows.popitem(last=False)

    def _detached(self, accounts: Sequence[Account]) -> Sequence[Account]:
        """Give the accounts tallies to count on while the store is away, apart from what it has confirmed."""
        for account in accounts:
            own = account.tally, account.tally is account.confirmed
            tally, confirmed = self._windows.get(account.key, own)
            account.tally = Tally.loads(tally.dumps()) if confirmed else tally
            account.tally.repeats = tally.repeats
            ledger.advance(account, ledger.now())
            if account.window is not None:
                self._remember(account)
        return accounts

    def _send_later(self, step: Step, error: StoreError) -> None:
        if not isinstance(error, Rejected):
            self._link.send_later(step)
            self._keeper.start()


def _unresolved(step: Step) -> Sequence[Denial]:
    raise StoreError("it could not be asked about the caller's run")


def _after_fork() -> None:
    for store in _all:
        store._start_afresh()  # What is waiting, and what is held, is the parent's to finish.


@atexit.register
def _close_all() -> None:
    for store in list(_all):
        store.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
