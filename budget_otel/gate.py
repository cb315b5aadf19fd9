"""Admit, settle and refuse: the only way that anything is charged, and the only place that waits for a store.

A thread waits for its store. An event loop does not: it awaits `off_loop`, or has its work done `soon`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from time import monotonic
from typing import TypeVar

from opentelemetry.trace import Span

from budget_otel.runs import loops
from budget_otel.runs.ending import TOOLS_OFF, Answer, Cause, set_aside, time_aside, turn_tools_off
from budget_otel.runs.state import CUT_SHORT, MAX_REFUSALS, RunState
from budget_otel.stores import Record, Store, workers
from budget_otel.stores.account import BUSY, Account, Denial, Hold, Narrowed, refuses
from budget_otel.stores.outbox import in_store
from budget_otel.telemetry import metrics, spans
from budget_otel.values.refusals import HAS_CLOSED, Cut, Refusal, busy, needs, unavailable, wording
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
    limits: Mapping[Account, Amounts] | None = None,
) -> Sequence[Denial]:
    """Charge a call if it fits. The denials are all enforced, or all shadow: then the call was charged.

    `limits` replaces some accounts' own, for this call.
    """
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
    if limits:
        seen = [Narrowed(each, limits[each]) if each in limits else each for each in accounts]
        denials: Sequence[Denial] = [_widened(each) for each in run.store.admit(seen, amounts, repeat, hold)]
    else:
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


def limits_beside(
    answers: Sequence[Answer], accounts: Sequence[Account], counters: Sequence[str]
) -> dict[Account, Amounts]:
    """What the limits come to while these answers are held back."""
    return {
        account: {
            name: max(0, n - set_aside(answers, account, name)) if name in counters else n
            for name, n in account.limits.items()
        }
        for account in accounts
        if answers and account.limits and not account.shadow
    }


def _widened(denial: Denial) -> Denial:
    if not isinstance(denial.account, Narrowed):
        return denial
    whole = denial.account.whole
    return denial._replace(account=whole, allowed=whole.limits.get(denial.counter, denial.allowed))


def settle(
    run: RunState,
    accounts: Sequence[Account],
    amounts: Amounts,
    hold: Hold | None = None,
    then: Callable[[], object] = int,
) -> None:
    """Charge what has already been spent. This never refuses, and never makes an event loop wait."""

    def settled() -> None:
        then()
        review(run, accounts)

    store = run.store
    store.settle(accounts, amounts, hold, settled, wait=store.is_shared and may_wait())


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


def first_deadline(
    accounts: Iterable[Account], answers: Sequence[Answer] = ()
) -> tuple[float, Account] | None:
    """When time is up, with these answers still to be given, and by which enforcing account."""
    first = None
    for account in accounts:
        if account.deadline is not None and not account.shadow:
            when = account.deadline - (time_aside(answers, account) if answers else 0)
            if first is None or when < first[0]:
                first = when, account
    return first


def overtime(account: Account) -> Denial:
    return Denial(account, "seconds", account.policy.seconds or 0, round(monotonic() - account.opened, 3))


def refuse(run: RunState, denials: Sequence[Denial], key: tuple[str, str], span: Span | None) -> Refusal:
    """Record a call's denials on its runs and in the metrics. Returns the refusal that speaks for them."""
    kind, name = key
    if refuses(denials):
        denials = [denial := next((each for each in denials if _stops_all_tools(each, name)), denials[0])]
        if kind == "tool":
            if _stops_all_tools(denial, name) and denial.counter != "store":
                _turn_tools_off(run, Cause(denial.account, denial.counter))
            for each in run.outward():
                each.ending.tool_refused(Cause(denial.account, denial.counter))
    exemplar = spans.exemplar(span)
    refusals = [_refusal(run, denial, name) for denial in denials]
    for denial, refusal in zip(denials, refusals, strict=True):
        metrics.active.budget(denial.account.policy).refused(refusal.limit, refusal.shadow, exemplar)
        _record(run, Cause(denial.account, denial.counter), "refused", exemplar)
        for each in run.outward():
            if len(each.refusals) < MAX_REFUSALS:
                each.refusals.append(refusal)
    return refusals[0]


def cut(run: RunState, cause: Cause, reason: str, span: Span | None) -> None:
    """Record a change to a request that went ahead."""
    span = span if span is not None and span.is_recording() else run.span
    spans.cut(span, _record(run, cause, reason, spans.exemplar(span)))


def _record(run: RunState, cause: Cause, reason: str, exemplar: dict[str, str] | None) -> Cut:
    account = cause.account
    cut = Cut(account.policy.name, limit_of(cause.counter), reason, account.shadow)
    metrics.active.budget(account.policy).cut(cut, exemplar)
    for each in run.outward():
        if len(each.cuts) < MAX_REFUSALS:
            each.cuts.append(cut)
    if not account.shadow:
        _cut_short(run)
    return cut


def _cut_short(run: RunState) -> None:
    unaware = []
    for each in run.outward():
        if not each.own.cut_short:
            each.own.cut_short = True
            if each.remote:
                unaware.append(each.own)
    _tell_owners(run, unaware, CUT_SHORT)


def _turn_tools_off(run: RunState, cause: Cause) -> None:
    if turn_tools_off(cause):
        _tell_owners(
            run, [each.own for each in run.outward() if each.remote and each.own is cause.account], TOOLS_OFF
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
    elif denial.reason == BUSY:
        message = busy(policy.terms.label, limit)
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
            + needs(limit, shown(counter, denial.needed)) * bool(denial.needed)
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
