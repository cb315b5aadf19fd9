"""The store for several processes on one host. Each batch of steps is the ledger inside one transaction."""

import copy
import json
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from budget_otel.stores import FORGOTTEN, Record, StoreError, ledger, schema
from budget_otel.stores.account import Account, Denial, Held, Tally
from budget_otel.stores.shared import SharedStore
from budget_otel.stores.step import Outcome, Rejected, Step, lease, lifetime

TIMEOUT = 1.5

_open: weakref.WeakSet["SqliteStore"] = weakref.WeakSet()
#: SQLite has one writer at a time, and this is the process's queue for it. Nobody sleeps while holding it.
_turn = threading.RLock()


class SqliteStore(SharedStore):
    failures = (sqlite3.Error,)

    def __init__(self, path: str, allow_on_error: Callable[[], bool]) -> None:
        super().__init__(allow_on_error)
        self._path = os.path.abspath(path)
        self.url = f"sqlite:///{self._path}"
        self._connection: sqlite3.Connection | None = None
        self._prune_at = 0.0
        _open.add(self)
        try:
            with self._transaction():
                pass
        except (sqlite3.Error, Rejected) as error:
            self.disconnect()
            raise StoreError(f"Cannot use {self._path} as the budget store: {error}") from error

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        # SQLite's own waiting backs off to 100 ms, and lets a busy process starve the others.
        give_up = time.monotonic() + TIMEOUT
        while True:
            with _turn:
                if (db := self._begin(may_retry=time.monotonic() < give_up)) is not None:
                    with db:
                        schema.bring_up_to_date(db)
                        yield db
                    return
            time.sleep(random.uniform(0, 0.001))

    def _begin(self, may_retry: bool) -> sqlite3.Connection | None:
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
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or not may_retry:
                raise
            return None
        return self._connection

    def start_afresh(self) -> None:
        super().start_afresh()
        #: The last step of each lane. Only this process sends its lanes, and no reply is ever lost.
        self._lanes: dict[str, int] = {}

    def apply(self, steps: Sequence[Step]) -> Sequence[Outcome]:
        taken, drafts = {}, []
        try:
            with self._transaction() as db:
                now = ledger.now()
                for step in steps:
                    lane, number = step.serial or ("", 0)
                    if lane and self._lanes.get(lane, 0) >= number:
                        step = Step("read", step.accounts)
                    elif lane:
                        taken[lane], self._lanes[lane] = self._lanes.get(lane, 0), number
                    drafts.append(self._take(db, step, now))
                if time.monotonic() >= self._prune_at:
                    self._prune_at = time.monotonic() + schema.prune(db, now)
        except BaseException:
            self._lanes.update(taken)
            raise
        for step, (copies, _) in zip(steps, drafts, strict=True):
            for account, draft in zip(step.accounts, copies, strict=True):
                draft.tally.holds = {}
                self.adopt(account, draft.tally, draft.tally.repeats)
        return [denials for _, denials in drafts]

    def _take(self, db: sqlite3.Connection, step: Step, now: int) -> tuple[list[Account], list[Denial]]:
        # The ledger works on copies, so that nobody sees a step before it is committed.
        drafts = [copy.copy(account) for account in step.accounts]
        before = [self._load(db, draft, step, now) for draft in drafts]
        denials: Sequence[Denial] = ()
        if step.action == "admit":
            denials = ledger.admit(drafts, step.amounts, step.repeat, step.hold)
        elif step.action == "settle":
            ledger.settle(drafts, step.amounts, step.hold)
        elif step.action == "reset":
            ledger.reset(drafts[0])
            db.execute("DELETE FROM repeats WHERE key = ?", (drafts[0].key,))
        elif step.action == "close":
            drafts[0].tally.used["closed"] = 1
        if step.record is not None:
            db.execute(
                "INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?)", (*step.record, now, now + lifetime())
            )
            db.execute("INSERT OR IGNORE INTO marks SELECT ?1 WHERE ?1 != ''", (self._mark,))
        for draft, (stored, holds) in zip(drafts, before, strict=True):
            tally, hold = draft.tally, step.hold
            if step.action == "renew" and hold and (held := tally.holds.get(hold.id)) and not held.charged:
                tally.holds[hold.id] = held._replace(lease=0)
            if tally.holds != holds or tally.dumps() != stored or step.action in ("renew", "publish"):
                self._save(db, draft, holds, now)
        return drafts, [each._replace(account=step.accounts[drafts.index(each.account)]) for each in denials]

    def _load(
        self, db: sqlite3.Connection, draft: Account, step: Step, now: int
    ) -> tuple[str, dict[str, Held]]:
        """Give the draft its stored tally, as of now. Returns what to compare with before saving."""
        row = db.execute("SELECT tally FROM accounts WHERE key = ?", (draft.key,)).fetchone()
        draft.tally = tally = Tally.loads(row[0]) if row else Tally()
        stored = row[0] if row else tally.dumps()
        if step.repeat is not None and draft.repeats is not None:
            query = "SELECT digest, seen FROM repeats WHERE key = ? AND digest = ?"
            tally.repeats.update(db.execute(query, (draft.key, step.repeat)))
        is_behind, is_due = ledger.is_behind(tally, draft.confirmed), 0 < tally.due <= now
        if is_behind or is_due:
            tally.holds = _holds(db.execute("SELECT id, hold FROM holds WHERE key = ?", (draft.key,)))
        elif step.hold is not None and step.action != "admit":
            query = "SELECT id, hold FROM holds WHERE key = ? AND id = ?"
            tally.holds = _holds(db.execute(query, (draft.key, step.hold.id)))
        holds = tally.holds.copy()
        ledger.roll(draft, now)
        if is_due:
            ledger.expire(tally, now, lifetime())
        if is_behind:
            ledger.restore(draft, draft.confirmed, self.own_holds(draft), now)
        return stored, holds

    def _save(self, db: sqlite3.Connection, draft: Account, before: dict[str, Held], now: int) -> None:
        tally, key = draft.tally, draft.key
        tally.born, tally.version = tally.born or now, tally.version + 1
        changed = {
            name: held._replace(lease=held.lease or now + lease())
            for name, held in tally.holds.items()
            if held != before.get(name)
        }
        tally.due = min(
            (each for each in (tally.due, *(held.lease for held in changed.values())) if each), default=0
        )
        db.execute(
            "INSERT INTO accounts VALUES (?, ?, ?)"
            " ON CONFLICT (key) DO UPDATE SET tally = excluded.tally, expires = excluded.expires",
            (key, tally.dumps(), max(now, tally.ends, tally.past.get("ends", 0)) + lifetime()),
        )
        for name, held in changed.items():
            db.execute("INSERT OR REPLACE INTO holds VALUES (?, ?, ?)", (key, name, json.dumps(held)))
        for name in before.keys() - tally.holds.keys():
            db.execute("DELETE FROM holds WHERE key = ? AND id = ?", (key, name))
        for digest, seen in tally.repeats.items():
            db.execute("INSERT OR REPLACE INTO repeats VALUES (?, ?, ?)", (key, digest, seen))

    def agree_mark(self, proposed: str) -> str:
        with self._transaction() as db:
            db.execute("INSERT INTO marks SELECT ? WHERE NOT EXISTS (SELECT * FROM marks)", (proposed,))
            return str(db.execute("SELECT mark FROM marks").fetchone()[0])

    def get_record(self, run_id: str) -> Record | None:
        with self._transaction() as db:
            now = ledger.now()
            query = "SELECT record, written FROM runs WHERE id = ? AND expires > ?"
            if row := db.execute(query, (run_id, schema.trusted_time(db, now))).fetchone():
                return Record(row[0], max(0, now - row[1]) / 1000)
            return (
                FORGOTTEN
                if db.execute("SELECT * FROM marks WHERE mark = ?", (run_id[-8:],)).fetchone()
                else None
            )

    def disconnect(self) -> None:
        with _turn:
            if self._connection is not None:
                self._connection.close()
                self._connection = None


def _holds(rows: sqlite3.Cursor) -> dict[str, Held]:
    return {name: Held(*json.loads(text)) for name, text in rows}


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
