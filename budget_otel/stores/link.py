"""A process's line to a shared store. It fails fast in an outage, and keeps what it could not send."""

import itertools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TypeVar

from budget_otel.stores import StoreError
from budget_otel.stores.step import Rejected, Step
from budget_otel.telemetry import metrics

T = TypeVar("T")

#: After a failure, the store is left alone for this many seconds, so that callers do not queue behind it.
PAUSE = 0.5
MAX_UNSENT = 100_000

_log = logging.getLogger("budget_otel")


class _Lane(threading.local):
    def __init__(self) -> None:
        self.name, self.numbers = os.urandom(12).hex(), itertools.count(1)
        self.in_store = self.catching_up = False


class Link:
    def __init__(self, apply: Callable[[Step], object], failures: tuple[type[Exception], ...]) -> None:
        self._apply, self._failures = apply, failures
        self.lane = _Lane()
        #: Work that was put off so as not to block an event loop, and steps that the store did not take.
        self.deferred: deque[Callable[[], object]] = deque()
        self.unsent: deque[Step] = deque()
        #: 0 unless the last attempt failed.
        self.paused_until = 0.0
        self._catching_up = threading.Lock()

    def serial(self) -> tuple[str, int]:
        return self.lane.name, next(self.lane.numbers)

    def attempt(self, operation: Callable[..., T], *args: object) -> T:
        if self.paused_until and monotonic() < self.paused_until:
            raise _counted(StoreError("it cannot be reached"))
        lane = self.lane
        lane.in_store = True
        try:
            result = operation(*args)
        except self._failures as error:
            if not self.paused_until:
                _log.error("The budget store failed: %s: %s", type(error).__name__, error)
            self.paused_until = monotonic() + PAUSE
            raise _counted(StoreError("it cannot be reached")) from error
        except StoreError as error:
            _counted(error)
            raise
        finally:
            lane.in_store = False
        self.paused_until = 0
        return result

    def send_later(self, step: Step) -> None:
        if len(self.unsent) < MAX_UNSENT:
            self.unsent.append(step)

    def catch_up(self, seconds: float = 1.0) -> None:
        """Apply what this process has put off, so that the next step sees it."""
        if not (self.unsent or self.deferred):
            return
        if self.lane.catching_up:
            if self.unsent:
                raise StoreError("it cannot be reached")
            return
        give_up = monotonic() + seconds
        while not self._catching_up.acquire(timeout=0.05):
            if self.paused_until or (self.unsent and monotonic() > give_up):
                raise _counted(StoreError("it cannot be reached"))
        try:
            self.lane.catching_up = True
            self._drain(give_up)
        finally:
            self.lane.catching_up = False
            self._catching_up.release()

    def _drain(self, give_up: float) -> None:
        # An entry leaves its queue only when it is done, so that other threads wait for it.
        due = len(self.deferred)
        while self.unsent or due:
            if self.unsent and monotonic() > give_up:
                raise _counted(StoreError("it is catching up after a failure"))
            if self.unsent and not (due and monotonic() < self.paused_until):
                with suppress(Rejected):
                    self.attempt(self._apply, self.unsent[0])
                self.unsent.popleft()
            else:
                try:
                    self.deferred[0]()
                finally:
                    self.deferred.popleft()
                    due -= 1


def _counted(error: StoreError) -> StoreError:
    metrics.add(metrics.active.families.store_errors)
    return error
