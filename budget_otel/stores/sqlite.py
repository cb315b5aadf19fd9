"""The store for several processes on one host. Each step is the ledger inside one transaction."""

import copy
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from budget_otel.stores import StoreError, ledger
from budget_otel.stores.account import Account, Denial, Tally, refuses
from budget_otel.stores.shared import SharedStore
from budget_otel.stores.step import LAYOUT, Rejected, Step, lease, lifetime, newer_layout

TIMEOUT = 1.5
_PRUNE_EVERY = 60_000
_PRUNE_AT_MOST = 1_000

_SCHEMA = (
    "CREATE TABLE accounts (key TEXT PRIMARY KEY, tally TEXT NOT NULL, expires INTEGER NOT NULL)",
    "CREATE TABLE repeats (key TEXT NOT NULL REFERENCES accounts ON DELETE CASCADE, digest TEXT NOT NULL,"
    " seen INTEGER NOT NULL, PRIMARY KEY (key, digest)) WITHOUT ROWID",
    "CREATE TABLE runs (id TEXT PRIMARY KEY, record TEXT NOT NULL, written INTEGER NOT NULL,"
    " expires INTEGER NOT NULL)",
    "CREATE INDEX accounts_by_expiry ON accounts (expires)",
    "CREATE INDEX runs_by_expiry ON runs (expires)",
    f"PRAGMA user_version = {LAYOUT}",
)

_open: weakref.WeakSet["SqliteStore"] = weakref.WeakSet()
_turn = threading.RLock()


class SqliteStore(SharedStore):
    failures = (sqlite3.Error,)

    def __init__(self, path: str, allow_on_error: Callable[[], bool]) -> None:
        super().__init__(allow_on_error)
        self._path = os.path.abspath(path)
        self._connection: sqlite3.Connection | None = None
        self._pruned = 0
        _open.add(self)
        try:
            with self._transaction():
                pass
        except (sqlite3.Error, Rejected) as error:
            self.disconnect()
            raise StoreError(f"Cannot use {self._path} as the budget store: {error}") from error

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        give_up = time.monotonic() + TIMEOUT
        if not _turn.acquire(timeout=TIMEOUT):
            raise sqlite3.OperationalError("database is locked")
        try:
            with self._begin(give_up) as db:
                (layout,) = db.execute("PRAGMA user_version").fetchone()
                if layout > LAYOUT:
                    raise newer_layout()
                for statement in () if layout else _SCHEMA:
                    db.execute(statement)
                yield db
        finally:
            _turn.release()

    def _begin(self, give_up: float) -> sqlite3.Connection:
        # SQLite's own waiting backs off to 100 ms, and lets a busy process starve the others.
        while True:
            try:
                if self._connection is None:
                    db = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
                    try:
                        db.executescript(
                            "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA foreign_keys=ON"
                        )
                    except sqlite3.Error:
                        db.close()
                        raise
                    self._connection = db
                self._connection.rollback()  # Ctrl-C may have left a transaction open.
                self._connection.execute("BEGIN IMMEDIATE")
                return self._connection
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
            time.sleep(random.uniform(0, 0.001))

    def apply(self, step: Step) -> Sequence[Denial]:
        denials: Sequence[Denial] = ()
        with self._transaction() as db:
            now = ledger.now()
            # The ledger works on copies, so that nobody sees a step before it is committed.
            drafts = [copy.copy(account) for account in step.accounts]
            before = [self._load(db, draft, step.repeat, now) for draft in drafts]
            if step.action == "admit":
                denials = ledger.admit(drafts, step.amounts, step.repeat, step.hold)
            elif step.action == "settle":
                ledger.settle(drafts, step.amounts, step.hold)
            elif step.action == "reset":
                ledger.reset(drafts[0])
                db.execute("DELETE FROM repeats WHERE key = ?", (drafts[0].key,))
            for draft, stored in zip(drafts, before, strict=True):
                if (
                    step.hold
                    and step.hold.id in draft.tally.holds
                    and (step.action != "admit" or not refuses(denials))
                ):
                    draft.tally.leases[step.hold.id] = now + lease()
                if draft.tally.dumps() != stored or step.action == "renew":
                    self._save(db, draft, now)
            if now - self._pruned > _PRUNE_EVERY:
                self._prune(db, now)
        for account, draft in zip(step.accounts, drafts, strict=True):
            self.adopt(account, draft.tally, draft.tally.repeats)
        return [denial._replace(account=step.accounts[drafts.index(denial.account)]) for denial in denials]

    def _load(self, db: sqlite3.Connection, draft: Account, repeat: str | None, now: int) -> str:
        """Give the draft its stored tally, as of now. Returns the text to compare with before saving."""
        row = db.execute(
            "SELECT tally FROM accounts WHERE key = ? AND expires > ?", (draft.key, now)
        ).fetchone()
        draft.tally = tally = Tally.loads(row[0]) if row else Tally()
        stored = row[0] if row else tally.dumps()
        if repeat is not None and draft.repeats is not None:
            query = "SELECT digest, seen FROM repeats WHERE key = ? AND digest = ?"
            tally.repeats.update(db.execute(query, (draft.key, repeat)))
        ledger.restore(draft, draft.confirmed, now)
        ledger.advance(draft, now)
        return stored

    def _save(self, db: sqlite3.Connection, draft: Account, now: int) -> None:
        tally = draft.tally
        tally.born, tally.version = tally.born or now, tally.version + 1
        db.execute(
            "INSERT INTO accounts VALUES (?, ?, ?)"
            " ON CONFLICT (key) DO UPDATE SET tally = excluded.tally, expires = excluded.expires",
            (draft.key, tally.dumps(), max(now, tally.ends) + lifetime()),
        )
        if tally.repeats:
            rows = [(draft.key, digest, seen) for digest, seen in tally.repeats.items()]
            db.executemany("INSERT OR REPLACE INTO repeats VALUES (?, ?, ?)", rows)

    def _prune(self, db: sqlite3.Connection, now: int) -> None:
        """Delete a batch of what has expired. While there is more, the next step deletes another."""
        query = "DELETE FROM {0} WHERE rowid IN (SELECT rowid FROM {0} WHERE expires <= ? LIMIT ?)"
        counts = [
            db.execute(query.format(table), (now, _PRUNE_AT_MOST)).rowcount for table in ("accounts", "runs")
        ]
        if max(counts) < _PRUNE_AT_MOST:
            self._pruned = now

    def put_record(self, run_id: str, record: str) -> None:
        with self._transaction() as db:
            now = ledger.now()
            db.execute(
                "INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?)",
                (run_id, record, now, now + lifetime()),
            )

    def get_record(self, run_id: str) -> tuple[str, float] | None:
        with self._transaction() as db:
            now = ledger.now()
            row = db.execute(
                "SELECT record, written FROM runs WHERE id = ? AND expires > ?", (run_id, now)
            ).fetchone()
        return (row[0], (now - row[1]) / 1000) if row else None

    def disconnect(self) -> None:
        with _turn:
            if self._connection is not None:
                self._connection.close()
                self._connection = None


def _before_fork() -> None:
    # A connection that crosses a fork confuses SQLite's locking, even if the child never uses it.
    _turn.acquire()
    for store in list(_open):
        store.disconnect()


def _in_child() -> None:
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _turn.release(), after_in_child=_in_child
    )
