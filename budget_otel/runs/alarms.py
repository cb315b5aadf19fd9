"""Calls functions at set times, on one thread, since starting a thread for each request is slow."""

import heapq
import itertools
import os
import threading
from collections.abc import Callable
from time import monotonic

from budget_otel import gate
from budget_otel.stores import workers
from budget_otel.telemetry import guarded


class Alarm:
    def __init__(self, work: Callable[[], object]) -> None:
        self.work: Callable[[], object] | None = work

    def cancel(self) -> None:
        self.work = None


class _Clock:
    def __init__(self) -> None:
        self._due: list[tuple[float, int, Alarm]] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._running = False
        self._sweep_at = 1_000

    def add(self, when: float, alarm: Alarm) -> None:
        with self._changed:
            if len(self._due) > self._sweep_at:
                self._due = sorted(each for each in self._due if each[2].work)
                self._sweep_at = 1_000 + 2 * len(self._due)
            heapq.heappush(self._due, (when, next(self._order), alarm))
            starts, self._running = not self._running, True
            if self._due[0][2] is alarm:
                self._changed.notify()
        if starts:
            try:
                workers.start(self._run, "budget_otel alarms")
            except RuntimeError:  # The interpreter is ending.
                self._running = False

    def _run(self) -> None:
        while (alarm := self._next()) is not None:
            if (work := alarm.work) is not None:
                with gate.without_waiting():
                    guarded(work)()

    def _next(self) -> Alarm | None:
        with self._changed:
            while self._due and (left := self._due[0][0] - monotonic()) > 0:
                self._changed.wait(min(left, 3600))
            self._running = bool(self._due)
            return heapq.heappop(self._due)[2] if self._due else None


_clock = _Clock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Clock.__init__(_clock))


def at(when: float, work: Callable[[], object]) -> Alarm:
    """Call `work` at a time on the monotonic clock."""
    _clock.add(when, alarm := Alarm(work))
    return alarm
