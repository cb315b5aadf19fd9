"""Runs that were opened elsewhere, and are joined by the id in baggage."""

import json
import threading
from collections import OrderedDict
from datetime import timedelta
from time import monotonic
from typing import Any

from budget_otel.runs import patches, settings
from budget_otel.runs.run import Run, alive
from budget_otel.stores import UNRESOLVED, Store, StoreError
from budget_otel.values.limits import Policy

_MAX_CACHED = 10_000
#: Seconds for which a run that was found, and one that was not, is not looked up again.
_TRUST_FOUND = 300.0
_TRUST_MISSING = 0.25

_UNKNOWN_LIMITS = Policy("joined", tool_calls=9 * 10**15, warn_at=None)
_cache: OrderedDict[str, "Joined"] = OrderedDict()


class Joined(Run):
    """It exists before the store has been asked, so that a span on an event loop can be bound to it."""

    _remote = True

    def __init__(self, run_id: str, store: Store) -> None:
        self.id, self._store = run_id, store
        self._accounts = ()
        self._unfinished = set()
        self._stamp = {"budget.run.id": run_id}
        self.found: bool | None = None
        self.stale_at = monotonic() + _TRUST_FOUND
        self._lock = threading.Lock()

    def resolve(self) -> bool:
        """Ask the store, once. Returns whether there is a run to answer to."""
        with self._lock:
            if self.found is None:
                original = self._find()
                if original is not None:
                    vars(self).update(vars(original), _unfinished=self._unfinished, _left=None, _context=None)
                if original is None or original._own.key == UNRESOLVED:
                    self.stale_at = monotonic() + _TRUST_MISSING
                if original is not None and any(each.policy._governs_requests for each in original._accounts):
                    patches.intercept()
                self.found = original is not None
            return self.found

    def _find(self) -> Run | None:
        if (local := alive.get(self.id)) and local._store is self._store:
            return local
        if local and local._store.copied:
            return local  # Its calls will explain that a forked child cannot spend it.
        try:
            found = self._store.lookup(self.id)
        except StoreError:
            # Its limits are unknown, so the store will treat each call as one that it failed to check.
            unknown = Run(_UNKNOWN_LIMITS, None, self._store, run_id=self.id)
            unknown._own.key = UNRESOLVED
            return None if settings.active.allow_on_store_error else unknown
        if found is None:
            return None
        run = None
        for entry in json.loads(found[0]):
            opened = monotonic() - found[1] - entry["age"]
            run = Run(_policy(entry), run, self._store, entry["account"], run_id=entry["id"], opened=opened)
        return run


def _policy(entry: dict[str, Any]) -> Policy:
    # Warnings go on the run's span, which its owner has.
    options: dict[str, Any] = {**entry["options"], "warn_at": None}
    if isinstance(options.get("window"), int):
        options["window"] = timedelta(milliseconds=options["window"])
    return Policy(entry["name"], **options)


def joined(run_id: str) -> Joined:
    """The run of this id. It does not wait for the store: `resolve` does."""
    store, run = settings.store(), _cache.get(run_id)
    if run is None or run._store is not store or monotonic() > run.stale_at:
        _cache.pop(run_id, None)
        run = _cache.setdefault(run_id, Joined(run_id, store))
        if len(_cache) > _MAX_CACHED:
            _cache.popitem(last=False)
    return run
