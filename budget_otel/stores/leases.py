"""Keeps a process's holds and open runs from expiring in a shared store."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from budget_otel.stores import Published, StoreError, step, workers
from budget_otel.stores.account import Account, Hold
from budget_otel.stores.outbox import BATCH, Outbox
from budget_otel.stores.step import Outcome, Step

TICK = 0.5
MAX_UNPUBLISHED = 10_000

_log = logging.getLogger("budget_otel")


@dataclass
class _KeptRun:
    run: Callable[[], Published | None]
    #: 0 while the store lacks its record.
    due: float


@dataclass
class KeptHold:
    hold: Hold
    accounts: Sequence[Account]
    #: 0 if the store may have lost it.
    due: float


class Leases:
    """Its thread runs only while there is something to renew, or to send again."""

    def __init__(
        self,
        outbox: Outbox,
        apply: Callable[[Sequence[Step]], Sequence[Outcome]],
        was_wiped: Callable[[], bool],
    ) -> None:
        self._outbox, self._apply, self._was_wiped = outbox, apply, was_wiped
        self._runs: dict[str, _KeptRun] = {}
        self.holds: dict[str, KeptHold] = {}
        #: Runs that closed before the store had heard of them. Queued work may yet want to join them.
        self._unpublished: list[Published] = []
        self._running = threading.Lock()

    def keep_run(self, run: Published, published: bool) -> None:
        self._runs[run.id] = _KeptRun(weakref.ref(run), monotonic() + step.RENEWAL if published else 0)
        self.start()

    def drop_run(self, run: Published) -> None:
        kept = self._runs.pop(run.id, None)
        if kept is not None and not kept.due and len(self._unpublished) < MAX_UNPUBLISHED:
            self._unpublished.append(run)
            self.start()

    def keep_hold(self, hold: Hold, accounts: Sequence[Account]) -> None:
        self.holds[hold.id] = KeptHold(hold, accounts, monotonic() + step.LEASE / 4)
        self.start()

    def lost(self) -> None:
        """The store has lost data, so write everything again."""
        for run in list(self._runs.values()):
            run.due = 0
        for hold in list(self.holds.values()):
            hold.due = 0

    def give_up(self) -> None:
        self._unpublished = []

    def start(self) -> None:
        if self._running.acquire(blocking=False):
            try:
                workers.start(self._keep, "budget_otel leases")
            except RuntimeError:  # The interpreter is ending, and sends what waits as it does.
                self._running.release()

    def _has_work(self) -> bool:
        return bool(self._runs or self.holds or self._unpublished or len(self._outbox))

    def _keep(self) -> None:
        while True:
            time.sleep(TICK)
            if not self._has_work():
                self._running.release()
                if not (self._has_work() and self._running.acquire(blocking=False)):
                    return
            try:
                with suppress(StoreError):
                    self._outbox.flush()
                    if (self._runs or self.holds) and self._outbox.attempt(self._was_wiped):
                        self.lost()
                    self.renew_holds()
                    self._renew_runs()
            except Exception:
                _log.exception("Renewing leases in the budget store failed.")

    def renew_holds(self) -> None:
        due = [kept for kept in list(self.holds.values()) if monotonic() >= kept.due]
        self._send(
            [
                Step("renew", each.accounts, hold=each.hold if not each.due else Hold(each.hold.id, {}, {}))
                for each in due
            ]
        )
        for kept in due:
            if (
                not kept.due and kept.hold.id not in self.holds
            ):  # It was settled while it was being taken again.
                self._outbox.post(Step("settle", kept.accounts, hold=Hold(kept.hold.id, {}, {})))
            kept.due = monotonic() + step.LEASE / 4

    def _renew_runs(self) -> None:
        due = []
        for run_id, kept in self._runs.copy().items():
            if (run := kept.run()) is None:
                self._runs.pop(run_id, None)
            elif monotonic() >= kept.due:
                due.append((run, kept))
        self._publish([run for run, _ in due])
        for _, kept in due:
            kept.due = monotonic() + step.RENEWAL
        while closed := self._unpublished[:BATCH]:
            self._publish(closed)
            del self._unpublished[: len(closed)]

    def _publish(self, runs: Sequence[Published]) -> None:
        self._send([Step("publish", run.kept_accounts(), record=(run.id, run.record())) for run in runs])

    def _send(self, steps: Sequence[Step]) -> None:
        for start in range(0, len(steps), BATCH):
            self._outbox.attempt(self._apply, steps[start : start + BATCH])
