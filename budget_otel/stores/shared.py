"""What the stores that processes share have in common: failure, retries, deferred work and leases."""

import atexit
import itertools
import logging
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from types import MappingProxyType
from typing import Generic, Literal, NamedTuple, TypeVar

from opentelemetry.context import Context, attach

from budget_otel.stores import RETENTION, UNRESOLVED, Published, StoreError, ledger
from budget_otel.stores.account import Account, Denial, Hold, Tally
from budget_otel.telemetry import metrics
from budget_otel.usage import Amounts
from budget_otel.waiting import on_event_loop

T = TypeVar("T")

#: The version of what is stored. A store that holds a newer one is refused.
LAYOUT = 1
#: Seconds: how long a hold outlives its holder, and how often an open run's keys are renewed.
LEASE = 60.0
RENEWAL = 300.0
TICK = 1.0
#: After a failure, the store is left alone for this long, so that callers do not queue behind it.
PAUSE = 0.5
MAX_UNSENT = 100_000
MAX_WINDOWS = 10_000

_log = logging.getLogger("budget_otel")
_all: weakref.WeakSet["SharedStore"] = weakref.WeakSet()


class Rejected(StoreError):
    """The store answered, but will never take this: trying again is no use."""


def newer_layout() -> Rejected:
    return Rejected(f"its data was written by a newer budget_otel (this one reads layout {LAYOUT}): upgrade")


def lifetime() -> int:
    """How long, in milliseconds, keys live after they were last written or renewed."""
    return int(1000 * (RETENTION + 2 * RENEWAL))


def lease() -> int:
    return int(1000 * LEASE)


class Step(NamedTuple):
    """One atomic step of the ledger."""

    action: Literal["admit", "settle", "read", "reset", "renew"]
    accounts: Sequence[Account]
    amounts: Amounts = MappingProxyType({})
    repeat: str | None = None
    hold: Hold | None = None
    #: The thread that took the step, and its number there. A step is applied once, however often it is sent.
    serial: tuple[str, int] | None = None


@dataclass
class _Kept(Generic[T]):
    """Something that expires in the store unless it is renewed when it is due."""

    item: T
    due: float


class _Lane(threading.local):
    def __init__(self) -> None:
        self.name, self.numbers = os.urandom(12).hex(), itertools.count(1)
        self.in_store = self.catching_up = False


class SharedStore:
    blocking = chosen = True
    #: What the subclass's client raises when the store fails.
    failures: tuple[type[Exception], ...]

    def __init__(self, allow_on_error: Callable[[], bool]) -> None:
        self._allow_on_error = allow_on_error
        self._start_afresh()
        _all.add(self)

    def _start_afresh(self) -> None:
        self._lane = _Lane()
        self._lock, self._catch_up_lock = threading.RLock(), threading.Lock()
        self._deferred: deque[Callable[[], object]] = deque()
        self._unsent: deque[Step] = deque()
        self._runs: dict[str, _Kept[weakref.ref[Published]]] = {}
        self._holds: dict[str, _Kept[Sequence[Account]]] = {}
        #: The last tally of recent windows, for use in an outage, and whether the store confirmed it.
        self._windows: OrderedDict[str, tuple[Tally, bool]] = OrderedDict()
        self._paused_until = 0.0
        self._wake = threading.Event()
        self._keeper: threading.Thread | None = None

    def _apply(self, step: Step) -> Sequence[Denial]:
        """Take a step in the store, and call `adopt` with each account's new tally."""
        raise NotImplementedError

    def _put_record(self, run_id: str, record: str) -> None:
        raise NotImplementedError

    def _get_record(self, run_id: str) -> tuple[str, float] | None:
        raise NotImplementedError

    def _was_wiped(self) -> bool:
        """Whether the store may have lost its data since this was last called."""
        return False

    def _disconnect(self) -> None:
        raise NotImplementedError

    def adopt(self, account: Account, tally: Tally, repeats: Mapping[str, int]) -> None:
        with self._lock:
            known = account.confirmed
            if (
                tally.version >= known.version or tally.born > known.born
            ):  # Replies reach threads in any order.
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

    def admit(
        self, accounts: Sequence[Account], amounts: Amounts, repeat: str | None, hold: Hold | None
    ) -> Sequence[Denial]:
        step = None
        try:
            self._catch_up()  # It may take steps of its own, so this one is numbered afterwards.
            step = Step("admit", accounts, amounts, repeat, hold, self._serial())
            if accounts and accounts[0].key == UNRESOLVED:
                raise _counted(StoreError("it could not be asked about the caller's run"))
            denials = self._try(self._apply, step)
        except StoreError as error:
            step = step or Step("admit", accounts, amounts, repeat, hold, self._serial())
            return self._admit_without_store(step, error)
        if hold is not None and (not denials or denials[0].account.shadow):
            self._lease(hold, accounts)
        return denials

    def _admit_without_store(self, step: Step, error: StoreError) -> Sequence[Denial]:
        strict = [a for a in step.accounts if not a.shadow and (a.limits or a.repeats is not None)]
        denials: Sequence[Denial]
        if strict and not self._allow_on_error():
            denials = [Denial(strict[-1], "store", 0, 0, str(error))]
        else:
            with self._lock:
                denials = ledger.admit(self._detached(step.accounts), step.amounts, step.repeat, step.hold)
            if not denials or denials[0].account.shadow:
                self._send_later(step._replace(action="settle", hold=None), error)
                return denials
        if step.hold is not None:  # The store may yet take the hold, when it thaws.
            self._send_later(Step("settle", step.accounts, hold=Hold(step.hold.id, {}, {})), error)
        return denials

    def settle(self, accounts: Sequence[Account], amounts: Amounts, hold: Hold | None) -> None:
        if hold is not None and not hold.amounts:
            self._holds.pop(hold.id, None)
        step = None
        try:
            self._catch_up()
            self._try(self._apply, step := Step("settle", accounts, amounts, None, hold, self._serial()))
        except StoreError as error:
            with self._lock:
                ledger.settle(self._detached(accounts), amounts, hold)
            self._send_later(step or Step("settle", accounts, amounts, None, hold, self._serial()), error)

    def read(self, accounts: Sequence[Account], *, strict: bool = False) -> None:
        try:
            self._catch_up()
            self._try(self._apply, Step("read", accounts))
        except StoreError:
            if strict:
                raise

    def reset(self, account: Account) -> None:
        self._catch_up()
        self._try(self._apply, Step("reset", [account], serial=self._serial()))
        account.tally.repeats.clear()

    def soon(self, work: Callable[[], object]) -> None:
        # The garbage collector can call this in the middle of another step.
        if self._lane.in_store or on_event_loop():
            self._deferred.append(work)
            self._keep()
            self._wake.set()
        else:
            work()

    def publish(self, run: Published) -> None:
        due = 0.0
        with suppress(StoreError):
            self._try(self._put_record, run.id, run._record())
            due = monotonic() + RENEWAL
        self._runs[run.id] = _Kept(weakref.ref(run), due)
        self._keep()

    def withdraw(self, run: Published) -> None:
        self._runs.pop(run.id, None)

    def lookup(self, run_id: str) -> tuple[str, float] | None:
        return self._try(self._get_record, run_id)

    def close(self) -> None:
        self._paused_until = 0
        with suppress(StoreError):
            self._catch_up(seconds=10)
        if self._unsent:
            _log.error("%d charges have not reached the budget store.", len(self._unsent))
        self._disconnect()

    def _serial(self) -> tuple[str, int]:
        return self._lane.name, next(self._lane.numbers)

    def _try(self, operation: Callable[..., T], *args: object) -> T:
        if self._paused_until and monotonic() < self._paused_until:
            raise _counted(StoreError("it cannot be reached"))
        lane = self._lane
        lane.in_store = True
        try:
            result = operation(*args)
        except self.failures as error:
            if not self._paused_until:
                _log.error("The budget store failed: %s: %s", type(error).__name__, error)
            self._paused_until = monotonic() + PAUSE
            raise _counted(StoreError("it cannot be reached")) from error
        except Rejected as error:
            _counted(error)
            raise
        finally:
            lane.in_store = False
        self._paused_until = 0
        return result

    def _send_later(self, step: Step, error: StoreError) -> None:
        if not isinstance(error, Rejected) and len(self._unsent) < MAX_UNSENT:
            self._unsent.append(step)
            self._keep()

    def _catch_up(self, seconds: float = 1.0) -> None:
        """Apply what this process has put off, so that the next step sees it."""
        lane = self._lane
        if not (self._unsent or self._deferred):
            return
        if lane.catching_up:
            if self._unsent:
                raise StoreError("it cannot be reached")
            return
        give_up = monotonic() + seconds
        while not self._catch_up_lock.acquire(timeout=0.05):
            if self._paused_until or (self._unsent and monotonic() > give_up):
                raise _counted(StoreError("it cannot be reached"))
        due = len(self._deferred)
        lane.catching_up = True
        try:
            # An entry leaves its queue only when it is done, so that other threads wait for it.
            while self._unsent or due:
                if self._unsent and monotonic() > give_up:
                    raise _counted(StoreError("it is catching up after a failure"))
                if self._unsent and not (due and monotonic() < self._paused_until):
                    with suppress(Rejected):
                        self._try(self._apply, self._unsent[0])
                    self._unsent.popleft()
                else:
                    try:
                        self._deferred[0]()
                    finally:
                        self._deferred.popleft()
                        due -= 1
        finally:
            lane.catching_up = False
            self._catch_up_lock.release()

    def _lease(self, hold: Hold, accounts: Sequence[Account]) -> None:
        self._holds[hold.id] = _Kept(accounts, monotonic() + LEASE / 4)
        self._keep()

    def _keep(self) -> None:
        with self._lock:
            if self._keeper is None:
                self._keeper = threading.Thread(
                    target=self._run_keeper, name="budget_otel keeper", daemon=True
                )
                self._keeper.start()

    def _run_keeper(self) -> None:
        attach(Context())  # Not the run that happened to start this thread.
        checked = monotonic()
        while True:
            woken = self._wake.wait(min(TICK, PAUSE) if self._paused_until else TICK)
            self._wake.clear()
            with self._lock:
                if not (woken or self._runs or self._holds or self._unsent or self._deferred):
                    self._keeper = None
                    return
            try:
                self._catch_up()
                if monotonic() - checked >= min(TICK, PAUSE):
                    checked = monotonic()
                    self._renew()
            except StoreError:
                pass
            except Exception:
                _log.exception("Deferred work on the budget store failed.")

    def _renew(self) -> None:
        for hold_id, hold in self._holds.copy().items():
            if monotonic() >= hold.due:
                with suppress(Rejected):
                    self._try(self._apply, Step("renew", hold.item, hold=Hold(hold_id, {}, {})))
                hold.due = monotonic() + LEASE / 4
        runs = self._runs.copy()
        wiped = self._try(self._was_wiped) if runs else False
        if wiped:
            for kept in runs.values():
                kept.due = 0
        for run_id, kept in runs.items():
            if (run := kept.item()) is None:
                self._runs.pop(run_id, None)
            elif monotonic() >= kept.due:
                with suppress(Rejected):
                    self._try(self._apply, Step("renew", run._kept_accounts()))
                    self._try(self._put_record, run_id, run._record())
                kept.due = monotonic() + RENEWAL


def _counted(error: StoreError) -> StoreError:
    metrics.add(metrics.active.families.store_errors)
    return error


def _after_fork() -> None:
    for store in _all:
        store._start_afresh()  # What is waiting, and what is held, is the parent's to finish.


@atexit.register
def _close_all() -> None:
    for store in list(_all):
        store.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
