"""The store for a fleet, on Redis or Valkey. Each step is one call of `ledger.lua`."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

from budget_otel.stores.account import Account, Denial, Tally
from budget_otel.stores.shared import SharedStore
from budget_otel.stores.step import LAYOUT, Rejected, Step, lease, lifetime, newer_layout
from budget_otel.values.extras import needs_extra

with needs_extra("redis"):
    import redis
    import redis.asyncio
    from redis.backoff import NoBackoff
    from redis.retry import Retry

PREFIX = "budget_otel:"
#: Each command gets two tries, so a frozen server costs twice this.
TIMEOUT = 0.7

SCRIPT = files(__package__).joinpath("ledger.lua").read_text()
_PUT = """local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HSET', KEYS[1], 'layout', ARGV[1], 'record', ARGV[2], 'written', now)
redis.call('PEXPIRE', KEYS[1], ARGV[3])"""
_MARK = "return redis.call('SET', KEYS[1], 1, 'PX', ARGV[1], 'GET')"
_GET = "return {redis.call('TIME'), redis.call('HMGET', KEYS[1], 'layout', 'record', 'written')}"

_WHERE = {"host", "port", "path", "db", "connection_pool", "protocol"}
_WHERE |= {"username", "password", "credential_provider", "client_name"}

_encode = json.JSONEncoder(separators=(",", ":"), default=dict).encode


class RedisStore(SharedStore):
    failures = (redis.RedisError, OSError)

    def __init__(self, source: object, allow_on_error: Callable[[], bool]) -> None:
        super().__init__(allow_on_error)
        self._pool = _pool_like(source)
        self._hashes = {script: hashlib.sha1(script.encode()).hexdigest() for script in (SCRIPT, _PUT, _GET)}

    def _command(self, *parts: object) -> Any:
        # Taking a connection from the pool for each command would add a fifth to its cost.
        try:
            client = self._idle.pop()
        except IndexError:
            client = redis.Redis(connection_pool=self._pool, single_connection_client=True)
        try:
            return client.execute_command(*parts)
        finally:
            self._idle.append(client)

    def _run(self, script: str, keys: Sequence[str], *args: object) -> Any:
        try:
            try:
                return self._command("EVALSHA", self._hashes[script], len(keys), *keys, *args)
            except redis.exceptions.NoScriptError:
                return self._command("EVAL", script, len(keys), *keys, *args)
        except redis.ResponseError as error:
            if "NEWER_LAYOUT" in str(error):
                raise newer_layout() from None
            if "WRONGTYPE" in str(error):
                raise Rejected(f"something else has written keys under {PREFIX}") from None
            raise

    def apply(self, step: Step) -> Sequence[Denial]:
        accounts, hold = step.accounts, step.hold
        keys = [f"{PREFIX}account:{account.key}" for account in accounts]
        lane, number = step.serial or (None, 0)
        if lane:
            keys.append(f"{PREFIX}lane:{lane}")
        request: list[object] = [step.action, number, lifetime(), step.amounts, step.repeat or False]
        request.append([*hold, lease()] if hold else False)
        # One argument costs the client less than many, and a budget's part of it is encoded once.
        terms = ",".join(
            [
                f"[{account.confirmed.born},{account.confirmed.version},{_terms(account)}]"
                for account in accounts
            ]
        )
        argument = f"[{_encode(request)},[{terms}]]"
        reply = self._run(SCRIPT, keys, argument)
        if reply is None:  # The server has less than it once confirmed.
            known = [[json.loads(each.confirmed.dumps()), each.confirmed.repeats.copy()] for each in accounts]
            reply = self._run(SCRIPT, keys, argument, _encode(known))
        denials = []
        for account, (state, seen, counter, used) in zip(accounts, json.loads(reply), strict=True):
            self.adopt(account, Tally.of(state), {step.repeat: seen} if step.repeat and seen else {})
            if counter:
                allowed = account.repeats if counter == "repeats" else account.limits[counter]
                denials.append(Denial(account, counter, allowed or 0, used))
        return [denial for denial in denials if not denial.account.shadow] or denials

    def put_record(self, run_id: str, record: str) -> None:
        self._run(_PUT, [f"{PREFIX}run:{run_id}"], LAYOUT, record, lifetime())

    def get_record(self, run_id: str) -> tuple[str, float] | None:
        (seconds, microseconds), (layout, record, written) = self._run(_GET, [f"{PREFIX}run:{run_id}"])
        if layout is None:
            return None
        if int(layout) > LAYOUT:
            raise newer_layout()
        return record.decode(), int(seconds) + int(microseconds) / 1e6 - int(written) / 1000

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._idle: list[Any] = []
        self._marker = f"{PREFIX}process:{os.urandom(12).hex()}"

    def was_wiped(self) -> bool:
        return self._command("EVAL", _MARK, 1, self._marker, lifetime()) is None

    def disconnect(self) -> None:
        self._idle.clear()
        self._pool.disconnect()


def _pool_like(source: object) -> redis.ConnectionPool:
    """The application's client says where to connect. Its own timeouts and retries would break ours."""
    client = redis.Redis.from_url(source) if isinstance(source, str) else source
    if not isinstance(client, redis.Redis | redis.asyncio.Redis):
        raise TypeError(
            f"store must be a URL or a redis-py client that is not a cluster's, got {type(source)}"
        )
    theirs = client.connection_pool
    kind: Any = theirs.connection_class
    if isinstance(client, redis.asyncio.Redis) and (kind := getattr(redis, kind.__name__, None)) is None:
        raise TypeError("This async client has a connection class of its own: give the store a sync client")
    where = {
        name: v for name, v in theirs.connection_kwargs.items() if name in _WHERE or name.startswith("ssl_")
    }
    return redis.ConnectionPool(
        kind,
        max_connections=2**16,
        socket_timeout=TIMEOUT,
        socket_connect_timeout=TIMEOUT,
        retry=Retry(NoBackoff(), 1),
        **where,
    )


def _terms(account: Account) -> str:
    """An account's limits, as the script reads them. They are kept for as long as the account is."""
    if account.encoded is None:
        repeats = False if account.repeats is None else account.repeats
        limits = [part for limit in account.limits.items() for part in limit]
        account.encoded = _encode([limits, repeats, account.shadow, account.window or False])[1:-1]
    return account.encoded
