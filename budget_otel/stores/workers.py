"""The threads that wait for a store on behalf of event loops.

A `ThreadPoolExecutor` will not do: it takes no work once the main thread has returned, and its threads stay.
"""

from __future__ import annotations

import contextvars
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable

#: One caller's round trip should not wait for another's, so there are many. Each ends when it is idle.
MAX_THREADS = 1_024
IDLE_SECONDS = 5.0

_log = logging.getLogger("budget_otel")


class _Workers:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs: deque[Callable[[], object]] = deque()
        #: Each idle thread waits for its own lock to be released.
        self._idle: dict[threading.Lock, None] = {}
        self._threads = 0

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            self._jobs.append(job)
            if self._idle:
                self._idle.popitem()[0].release()
                return
            if self._threads >= MAX_THREADS:
                return
            self._threads += 1
        try:
            start(self._work, "budget_otel worker")
        except RuntimeError:  # The interpreter is ending, or has no threads left.
            self._work(linger=0)

    def drain(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        while (self._jobs or self._threads > len(self._idle)) and time.monotonic() < give_up:
            time.sleep(0.001)

    def _work(self, linger: float = IDLE_SECONDS) -> None:
        bell = threading.Lock()
        bell.acquire()
        while self._do_one(bell) or self._wait(bell, linger):
            pass

    def _do_one(self, bell: threading.Lock) -> bool:
        with self._lock:
            if not self._jobs:
                self._idle[bell] = None
                return False
            job = self._jobs.popleft()
        try:
            job()
        except Exception:
            _log.exception("Deferred work on the budget store failed.")
        return True

    def _wait(self, bell: threading.Lock, linger: float) -> bool:
        if bell.acquire(timeout=linger):
            return True
        with self._lock:
            if bell not in self._idle:  # It was rung just now.
                return bell.acquire()
            del self._idle[bell]
            self._threads -= 1
        return False


def start(work: Callable[[], object], name: str) -> None:
    """Start a thread of ours, outside whichever run happens to need it first."""
    contextvars.Context().run(threading.Thread(target=work, name=name, daemon=True).start)


_workers = _Workers()
submit, drain = _workers.submit, _workers.drain

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Workers.__init__(_workers))
