"""The thread that keeps a process's holds and open runs from expiring, and sends what was put off."""

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Generic, Protocol, TypeVar

from opentelemetry.context import Context, attach

from budget_otel.stores import Published, StoreError, step
from budget_otel.stores.account import Account, Hold
from budget_otel.stores.link import Link
from budget_otel.stores.step import Rejected, Step

T = TypeVar("T")

TICK = 0.5
MAX_UNPUBLISHED = 10_000

_log = logging.getLogger("budget_otel")


class Backend(Protocol):
    def apply(self, step: Step) -> object: ...
    def put_record(self, run_id: str, record: str) -> None: ...
    def was_wiped(self) -> bool: ...


@dataclass
class _Kept(Generic[T]):
    item: T
    due: float


class Keeper:
    """Its thread runs only while there is something to keep."""

    def __init__(self, backend: Backend, link: Link) -> None:
        self._backend, self._link = backend, link
        self._runs: dict[str, _Kept[Callable[[], Published | None]]] = {}
        self._holds: dict[str, _Kept[Sequence[Account]]] = {}
        #: Runs that closed before the store had heard of them. Queued work may yet want to join them.
        self._unpublished: list[Published] = []
        self._lock, self._wake = threading.RLock(), threading.Event()
        self._thread: threading.Thread | None = None

    def keep_run(self, run: Published, published: bool) -> None:
        self._runs[run.id] = _Kept(weakref.ref(run), monotonic() + step.RENEWAL if published else 0)
        self.start()

    def drop_run(self, run: Published) -> None:
        kept = self._runs.pop(run.id, None)
        if kept is not None and not kept.due and len(self._unpublished) < MAX_UNPUBLISHED:
            self._unpublished.append(run)
            self.start()

    def keep_hold(self, hold: Hold, accounts: Sequence[Account]) -> None:
        self._holds[hold.id] = _Kept(accounts, monotonic() + step.LEASE / 4)
        self.start()

    def drop_hold(self, hold: Hold) -> None:
        self._holds.pop(hold.id, None)

    def give_up(self) -> None:
        """Stop trying to send what the store would not take."""
        self._link.unsent, self._unpublished = deque(), []

    def start(self, *, at_once: bool = False) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="budget_otel keeper", daemon=True)
                self._thread.start()
        if at_once:
            self._wake.set()

    def _run(self) -> None:
        attach(Context())  # Not the run that happened to start this thread.
        renewed, link = monotonic(), self._link
        while True:
            woken = self._wake.wait(TICK)
            self._wake.clear()
            with self._lock:
                if not (
                    woken or self._runs or self._holds or self._unpublished or link.unsent or link.deferred
                ):
                    self._thread = None
                    return
            try:
                link.catch_up()
                if monotonic() - renewed >= TICK:
                    renewed = monotonic()
                    self._renew()
            except StoreError:
                pass
            except Exception:
                _log.exception("Deferred work on the budget store failed.")

    def _renew(self) -> None:
        for hold_id, hold in self._holds.copy().items():
            if monotonic() >= hold.due:
                with suppress(Rejected):
                    self._link.attempt(
                        self._backend.apply, Step("renew", hold.item, hold=Hold(hold_id, {}, {}))
                    )
                hold.due = monotonic() + step.LEASE / 4
        runs = self._runs.copy()
        wiped = self._link.attempt(self._backend.was_wiped) if runs else False
        for kept in runs.values() if wiped else ():
            kept.due = 0
        for run_id, kept in runs.items():
            if (run := kept.item()) is None:
                self._runs.pop(run_id, None)
            elif monotonic() >= kept.due:
                self._publish(run)
                kept.due = monotonic() + step.RENEWAL
        while self._unpublished:
            self._publish(self._unpublished[0])
            del self._unpublished[0]

    def _publish(self, run: Published) -> None:
        with suppress(Rejected):
            self._link.attempt(self._backend.apply, Step("renew", run._kept_accounts()))
            self._link.attempt(self._backend.put_record, run.id, run._record())
