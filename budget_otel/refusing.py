"""Turns a store's denials into a refusal, and records it on the runs and in the metrics."""

from collections.abc import Sequence

from opentelemetry.trace import Span

from budget_otel.gate import settle
from budget_otel.refusal import Refusal, unavailable, wording
from budget_otel.run import CUT_SHORT, MAX_REFUSALS, TOOLS_OFF, Run
from budget_otel.stores.account import Account, Denial, refuses
from budget_otel.telemetry import metrics, spans
from budget_otel.usage import TOOL, limit_of, shown
from budget_otel.window import reopening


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
