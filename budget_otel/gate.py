"""Admit and settle: the only way that anything is charged."""

from collections.abc import Iterable, Sequence
from math import inf
from time import monotonic

from budget_otel.run import Run
from budget_otel.stores.account import Account, Denial, Hold, refuses
from budget_otel.telemetry import spans
from budget_otel.usage import Amounts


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
