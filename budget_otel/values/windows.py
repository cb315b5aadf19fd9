"""Windows: when one ends, and which account a key has in it."""

import calendar
import hashlib
import time
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeAlias
from uuid import UUID

Window: TypeAlias = Literal["minute", "hour", "day", "month"] | timedelta
Key: TypeAlias = str | int | UUID

MAX_KEY = 1024
_LENGTHS = {"minute": 60_000, "hour": 3_600_000, "day": 86_400_000}


def stored(window: object) -> str | int:
    """A window as stores take it: a calendar unit, or a length in milliseconds."""
    if isinstance(window, timedelta) and timedelta(milliseconds=1) <= window <= timedelta(days=3660):
        return window // timedelta(milliseconds=1)
    if isinstance(window, str) and window in (*_LENGTHS, "month"):
        return window
    raise ValueError(
        f'window must be "minute", "hour", "day", "month", or a timedelta of up to 10 years, got {window!r}'
    )


def end_of(window: str | int, now: int) -> int:
    """When a window that is open at `now` ends. Times are in milliseconds since the epoch."""
    if isinstance(window, int):
        return now + window
    if window in _LENGTHS:
        return now - now % _LENGTHS[window] + _LENGTHS[window]
    today = datetime.fromtimestamp(now // 1000, UTC)
    return 1000 * calendar.timegm((today.year + today.month // 12, today.month % 12 + 1, 1, 0, 0, 0))


def reopening(window: str | int, ends: int) -> datetime | None:
    """When the window ends, or `None` for one that only a first charge will begin."""
    if not ends and isinstance(window, str):
        ends = end_of(window, int(1000 * time.time()))
    return datetime.fromtimestamp(ends / 1000, UTC) if ends else None


def account_key(budget: str, window: object, key: object) -> str:
    """A digest, so that no store holds a user's key, and no key can pass for another."""
    if key is None:
        raise ValueError(f"Budget {budget!r} has a window, so it needs a key, as in run(key=tenant_id)")
    if isinstance(key, bool) or not isinstance(key, Key):
        raise TypeError(f"key must be a string, an int or a UUID, got {type(key).__name__}")
    text = str(key)
    if not text.strip() or len(text) > MAX_KEY:
        raise ValueError(f"key must have 1 to {MAX_KEY} characters and not be blank, got {len(text)}")
    digest = hashlib.sha256(f"{window}:{len(budget)}:{budget}{text}".encode("utf-8", "surrogatepass"))
    return f"window:{digest.hexdigest()[:32]}"
