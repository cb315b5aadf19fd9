"""Admit, settle and refuse: the only way that anything is charged."""

from collections.abc import Iterable, Sequence
from math import inf
from time import monotonic

from opentelemetry.trace import Span

from budget_otel.runs.run import CUT_SHORT, MAX_REFUSALS, TOOLS_OFF, Run
from budget_otel.stores.account import Account, Denial, Hold, refuses
from budget_otel.telemetry import metrics, spans
from budget_otel.values.refusals import Refusal, unavailable, wording
from budget_otel.values.usage import TOOL, Amounts, limit_of, shown
from budget_otel.values.windows import reopening


def admit(
    run: Run,
    accounts: Sequence[Account],
    amounts: Amounts,
    repeat: str | None = None,
    hold: Hold | None = None,
) -> Sequence[Denial]:
    """Charge a call if it fits. The denials are all enforced, or all shadow: then the call was charged."""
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
    denials = run._store.admit(accounts, amounts, repeat, hold)
    if denials and refuses(denials):
        return denials
    for account in accounts:
        marks = account.marks
        for counter in amounts:
            if counter in marks and account.tally.used.get(counter, 0) >= marks[counter]:
                _warn(run, account, counter, account.tally.used[counter])
        if repeat is not None and account.tally.repeats.get(repeat, 0) >= marks.get("repeats", inf):
            _warn(run, account, "repeats", account.tally.repeats[repeat])
    # One denial for each shadow account.
    return list({denial.account: denial for denial in (*denials, *late)}.values()) if late else denials


def settle(run: Run, accounts: Sequence[Account], amounts: Amounts, hold: Hold | None = None) -> None:
    """Charge what has already been spent. This never refuses, and never waits for the store."""

    def post() -> None:
        run._store.settle(accounts, amounts, hold)
        review(run, accounts)

    run._store.soon(post)


def review(run: Run, accounts: Iterable[Account]) -> None:
    """Give every warning that is due."""
    for account in accounts:
        for counter, mark in list(account.marks.items()):
            used = account.elapsed() if counter == "seconds" else account.tally.used.get(counter, 0)
            if used >= mark:
                _warn(run, account, counter, used)


def _warn(run: Run, account: Account, counter: str, used: float) -> None:
    if account.marks.pop(counter, None) is not None:
        policy = account.policy
        owners = (
            each for each in run._outward() if account in (each._limited, each._account_of(policy.name))
        )
        owner = next(owners, run)
        allowed = account.limits[counter] if counter in account.limits else getattr(policy, counter)
        spans.warned(owner._span, policy._label, counter, allowed, used)


def first_deadline(accounts: Iterable[Account]) -> Account | None:
    """The enforcing account whose time is up first."""
    first, soonest = None, inf
    for account in accounts:
        if account.deadline is not None and account.deadline < soonest and not account.shadow:
            first, soonest = account, account.deadline
    return first


def overtime(account: Account) -> Denial:
    return Denial(account, "seconds", account.policy.seconds or 0, round(monotonic() - account.opened, 3))


def refuse(run: Run, denials: Sequence[Denial], key: tuple[str, str], span: Span | None) -> Refusal:
    """Record a call's denials on its runs and in the metrics. Returns the refusal that speaks for them."""
    kind, name = key
    if refuses(denials):
        denials = [denial := next((each for each in denials if _stops_all_tools(each, name)), denials[0])]
        cut_short(run)
        if kind == "tool":
            if _stops_all_tools(denial, name) and denial.counter != "store":
                _turn_tools_off(run, denial.account)
            for each in run._outward():
                each._turns.refused += 1
    exemplar = spans.exemplar(span)
    refusals = [_refusal(denial, name) for denial in denials]
    for denial, refusal in zip(denials, refusals, strict=True):
        metrics.active.budget(denial.account.policy).refused(refusal.limit, refusal.shadow, exemplar)
        for each in run._outward():
            if len(each._refusals) < MAX_REFUSALS:
                each._refusals.append(refusal)
    return refusals[0]


def cut_short(run: Run) -> None:
    unaware = []
    for each in run._outward():
        if not each._own.cut_short:
            each._own.cut_short = True
            if each._remote:
                unaware.append(each._own)
    _tell_owners(run, unaware, CUT_SHORT)


def _turn_tools_off(run: Run, account: Account) -> None:
    if account.tools_off != account.tally.ends:
        account.tools_off = account.tally.ends
        _tell_owners(
            run, [each._own for each in run._outward() if each._remote and each._own is account], TOOLS_OFF
        )


def _tell_owners(run: Run, accounts: Sequence[Account], counter: str) -> None:
    if accounts and run._store.blocking:
        settle(run, accounts, {counter: 1})


def _stops_all_tools(denial: Denial, name: str) -> bool:
    # Another tool's counter denies a call only once it has been overrun, and then it denies every call.
    return denial.account.all_tools and denial.counter not in ("repeats", TOOL + name)


def _refusal(denial: Denial, name: str) -> Refusal:
    account, counter = denial.account, denial.counter
    policy, limit, allowed = account.policy, limit_of(counter), shown(counter, denial.allowed)
    tool = counter.removeprefix(TOOL) if limit == "per_tool" else name
    if counter == "store":
        message = unavailable(denial.reason)
    else:
        scope = _scope(account)
        message = policy.message or wording(
            policy._label, limit, allowed, tool, scope=scope, all_tools=_stops_all_tools(denial, name)
        )
    return Refusal(policy.name, limit, allowed, shown(counter, denial.used), message, name, account.shadow)


def _scope(account: Account) -> str:
    if account.window is None:
        return "in this run"
    reopens = reopening(account.window, account.tally.ends)
    return (
        f"until {reopens:%Y-%m-%d %H:%M:%S} UTC, when its window reopens" if reopens else "in any one window"
    )
