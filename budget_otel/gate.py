"""Admit, settle and refuse: the only way that anything is charged, and the only place that waits for a store.

A thread waits for its store. An event loop does not: it awaits `off_loop`, or has its work done `soon`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import inf
from time import monotonic
from typing import TypeVar

from opentelemetry.trace import Span

from budget_otel.runs import loops
from budget_otel.runs.state import CUT_SHORT, MAX_REFUSALS, TOOLS_OFF, RunState
from budget_otel.stores import Record, Store, workers
from budget_otel.stores.account import Account, Denial, Hold, refuses
from budget_otel.stores.outbox import in_store
from budget_otel.telemetry import metrics, spans
from budget_otel.values.refusals import HAS_CLOSED, Refusal, unavailable, wording
from budget_otel.values.usage import TOOL, Amounts, limit_of, shown
from budget_otel.values.windows import reopening

T = TypeVar("T")


def may_wait() -> bool:
    """False on an event loop, and where the garbage collector has interrupted a step."""
    return not (in_store.get() or loops.on_event_loop())


@contextmanager
def without_waiting() -> Iterator[None]:
    token = in_store.set(True)
    try:
        yield
    finally:
        in_store.reset(token)


async def off_loop(store: Store, work: Callable[[], T]) -> T:
    """Do work that may wait for a store. A cancellation waits for it too."""
    return await loops.in_thread(work) if store.is_shared else work()


def soon(store: Store, work: Callable[[], object]) -> None:
    """Do work that may wait for a store: now if this thread may wait, and else in the background."""
    if store.is_shared and not may_wait():
        workers.submit(work)
    else:
        work()


def read(store: Store, accounts: Sequence[Account], *, strict: bool = False) -> None:
    store.read(accounts, strict=strict)


def lookup(store: Store, run_id: str) -> Record | None:
    return store.lookup(run_id)


def publish(run: RunState) -> None:
    run.store.publish(run)


def withdraw(run: RunState, accounts: Sequence[Account], *, joinable: bool) -> None:
    run.store.withdraw(run, accounts, joinable=joinable)


def admit(
    run: RunState,
    accounts: Sequence[Account],
    amounts: Amounts,
    repeat: str | None = None,
    hold: Hold | None = None,
) -> Sequence[Denial]:
    """Charge a call if it fits. The denials are all enforced, or all shadow: then the call was charged."""
    if run.fault:
        return (Denial(run.own, "store", 0, 0, run.fault),)
    late: tuple[Denial, ...] = ()
    for account in accounts:
        if account.deadline is not None:
            used = monotonic() - account.opened
            if used >= account.marks.get("seconds", inf):
                _warn(run, account, "seconds", used)
            if account.opened + used >= account.deadline:
                if not account.shadow:
                    return (overtime(account),)
                late += (overtime(account),)
    denials = run.store.admit(accounts, amounts, repeat, hold)
    if denials and refuses(denials):
        return denials
    for account in accounts:
        marks, tally = account.marks, account.tally  # Another thread may take a mark, or replace the tally.
        for counter in amounts:
            if counter in marks and (used := tally.used.get(counter, 0)) >= marks.get(counter, inf):
                _warn(run, account, counter, used)
        if repeat is not None and (used := tally.repeats.get(repeat, 0)) >= marks.get("repeats", inf):
            _warn(run, account, "repeats", used)
    # One denial for each shadow account.
    return list({denial.account: denial for denial in (*denials, *late)}.values()) if late else denials


def settle(run: RunState, accounts: Sequence[Account], amounts: Amounts, hold: Hold | None = None) -> None:
    """Charge what has already been spent. This never refuses, and never makes an event loop wait."""
    store = run.store
    store.settle(accounts, amounts, hold, partial(review, run, accounts), wait=store.is_shared and may_wait())


def review(run: RunState, accounts: Iterable[Account]) -> None:
    """Give every warning that is due."""
    for account in accounts:
        for counter, mark in account.marks.copy().items():
            used = account.elapsed() if counter == "seconds" else account.tally.used.get(counter, 0)
            if used >= mark:
                _warn(run, account, counter, used)


def _warn(run: RunState, account: Account, counter: str, used: float) -> None:
    if account.marks.pop(counter, None) is not None:
        policy = account.policy
        allowed = account.limits[counter] if counter in account.limits else getattr(policy, counter)
        spans.warned(run.owner_of(account).span, policy.terms.label, counter, allowed, used)


def first_deadline(accounts: Iterable[Account]) -> Account | None:
    """The enforcing account whose time is up first."""
    first, soonest = None, inf
    for account in accounts:
        if account.deadline is not None and account.deadline < soonest and not account.shadow:
            first, soonest = account, account.deadline
    return first


def overtime(account: Account) -> Denial:
    return Denial(account, "seconds", account.policy.seconds or 0, round(monotonic() - account.opened, 3))


def refuse(run: RunState, denials: Sequence[Denial], key: tuple[str, str], span: Span | None) -> Refusal:
    """Record a call's denials on its runs and in the metrics. Returns the refusal that speaks for them."""
    kind, name = key
    if refuses(denials):
        denials = [denial := next((each for each in denials if _stops_all_tools(each, name)), denials[0])]
        cut_short(run)
        if kind == "tool":
            if _stops_all_tools(denial, name) and denial.counter != "store":
                _turn_tools_off(run, denial.account)
            for each in run.outward():
                each.turns.refused += 1
    exemplar = spans.exemplar(span)
    refusals = [_refusal(run, denial, name) for denial in denials]
    for denial, refusal in zip(denials, refusals, strict=True):
        metrics.active.budget(denial.account.policy).refused(refusal.limit, refusal.shadow, exemplar)
        for each in run.outward():
            if len(each.refusals) < MAX_REFUSALS:
                each.refusals.append(refusal)
    return refusals[0]


def cut_short(run: RunState) -> None:
    unaware = []
    for each in run.outward():
        if not each.own.cut_short:
            each.own.cut_short = True
            if each.remote:
                unaware.append(each.own)
    _tell_owners(run, unaware, CUT_SHORT)


def _turn_tools_off(run: RunState, account: Account) -> None:
    if account.tools_off != account.tally.ends:
        account.tools_off = account.tally.ends
        _tell_owners(
            run, [each.own for each in run.outward() if each.remote and each.own is account], TOOLS_OFF
        )


def _tell_owners(run: RunState, accounts: Sequence[Account], counter: str) -> None:
    if accounts:
        settle(run, accounts, {counter: 1})


def _stops_all_tools(denial: Denial, name: str) -> bool:
    # Another tool's counter denies a call only once it has been overrun, and then it denies every call.
    return denial.account.all_tools and denial.counter not in ("repeats", TOOL + name)


def _refusal(run: RunState, denial: Denial, name: str) -> Refusal:
    account, counter = denial.account, denial.counter
    policy, limit, allowed = account.policy, limit_of(counter), shown(counter, denial.allowed)
    tool = counter.removeprefix(TOOL) if limit == "per_tool" else name
    if counter == "store":
        message = unavailable(denial.reason)
    else:
        scope = _scope(account)
        message = (
            policy.message
            or wording(
                policy.terms.label,
                limit,
                allowed,
                tool,
                scope=scope,
                all_tools=_stops_all_tools(denial, name),
            )
            + HAS_CLOSED * run.owner_of(account).has_closed
        )
    return Refusal(policy.name, limit, allowed, shown(counter, denial.used), message, name, account.shadow)


def _scope(account: Account) -> str:
    if account.window is None:
        return "in this run"
    reopens = reopening(account.window, account.tally.ends)
    return (
        f"until {reopens:%Y-%m-%d %H:%M:%S} UTC, when its window reopens" if reopens else "in any one window"
    )
