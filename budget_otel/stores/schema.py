"""SQLite's tables: making them, moving them to a newer layout, and clearing out what has expired."""

import json
import sqlite3
import time

from budget_otel.stores import ledger
from budget_otel.stores.step import LAYOUT, lifetime, newer_layout

_PRUNE_EVERY = 60.0
_PRUNE_AT_MOST = 1_000

#: What each layout adds to the one before it.
_TABLES = {
    1: (
        "CREATE TABLE accounts (key TEXT PRIMARY KEY, tally TEXT NOT NULL, expires INTEGER NOT NULL)",
        "CREATE TABLE repeats (key TEXT NOT NULL REFERENCES accounts ON DELETE CASCADE, digest TEXT NOT NULL,"
        " seen INTEGER NOT NULL, PRIMARY KEY (key, digest)) WITHOUT ROWID",
        "CREATE TABLE runs (id TEXT PRIMARY KEY, record TEXT NOT NULL, written INTEGER NOT NULL,"
        " expires INTEGER NOT NULL)",
        "CREATE INDEX accounts_by_expiry ON accounts (expires)",
        "CREATE INDEX runs_by_expiry ON runs (expires)",
    ),
    2: (
        "CREATE TABLE holds (key TEXT NOT NULL REFERENCES accounts ON DELETE CASCADE, id TEXT NOT NULL,"
        " hold TEXT NOT NULL, PRIMARY KEY (key, id)) WITHOUT ROWID",
        "CREATE TABLE marks (mark TEXT PRIMARY KEY)",
        "CREATE TABLE clock (trusted INTEGER NOT NULL, uptime INTEGER NOT NULL)",
    ),
}


def bring_up_to_date(db: sqlite3.Connection) -> None:
    (layout,) = db.execute("PRAGMA user_version").fetchone()
    if layout > LAYOUT:
        raise newer_layout()
    if layout == LAYOUT:
        return
    for version in range(layout + 1, LAYOUT + 1):
        for statement in _TABLES[version]:
            db.execute(statement)
    db.execute("INSERT INTO clock VALUES (?, ?)", (ledger.now(), _uptime()))
    _move_holds(db)
    db.execute(f"PRAGMA user_version = {LAYOUT}")


def _move_holds(db: sqlite3.Connection) -> None:
    """Layout 1 kept them inside the tally."""
    now = ledger.now()
    for key, text in db.execute(
        """SELECT key, tally FROM accounts WHERE tally LIKE '%"holds"%' OR tally LIKE '%"gone"%'"""
    ).fetchall():
        tally = json.loads(text)
        leases = tally.pop("leases", {})
        holds = {
            name: [amounts, leases.get(name, now), 0, False]
            for name, amounts in tally.pop("holds", {}).items()
        }
        # One that was charged has its amounts. One from a window that has passed has none.
        holds |= {
            name: [amounts, now + lifetime(), 0 if amounts else -1, True]
            for name, amounts in tally.pop("gone", {}).items()
        }
        tally["due"] = min((hold[1] for hold in holds.values()), default=0)
        db.execute("UPDATE accounts SET tally = ? WHERE key = ?", (json.dumps(tally), key))
        db.executemany(
            "INSERT INTO holds VALUES (?, ?, ?)",
            [(key, name, json.dumps(hold)) for name, hold in holds.items()],
        )


def trusted_time(db: sqlite3.Connection, now: int) -> int:
    """The time to expire things by. It follows the clock at no more than twice the pace of the host's uptime.

    So a clock that jumps ahead erases nothing, and the time that the host was off is made up gradually.
    """
    trusted, earlier = db.execute("SELECT trusted, uptime FROM clock").fetchone()
    uptime = _uptime()
    trusted = (
        min(now, trusted + 2 * (uptime - earlier if uptime >= earlier else uptime))
        if now > trusted
        else trusted
    )
    db.execute("UPDATE clock SET trusted = ?, uptime = ?", (trusted, uptime))
    return int(min(trusted, now))


def prune(db: sqlite3.Connection, now: int) -> float:
    """Delete a batch of what has expired. Returns the seconds until the next is due."""
    query = "DELETE FROM {0} WHERE rowid IN (SELECT rowid FROM {0} WHERE expires <= ? LIMIT ?)"
    before = trusted_time(db, now)
    counts = [
        db.execute(query.format(table), (before, _PRUNE_AT_MOST)).rowcount for table in ("accounts", "runs")
    ]
    return 0 if max(counts) == _PRUNE_AT_MOST else _PRUNE_EVERY


def _uptime() -> int:
    return time.monotonic_ns() // 1_000_000
