"""A run: the accounts that its calls answer to, and what its caller can read."""

import json
import os
from collections.abc import Iterator, Sequence
from contextvars import Token
from time import monotonic
from typing import Protocol
from weakref import WeakValueDictionary

from opentelemetry.context import Context, create_key
from opentelemetry.trace import Span

from budget_otel.runs.report import Reading
from budget_otel.stores import Store
from budget_otel.stores.account import Account
from budget_otel.telemetry import metrics, spans
from budget_otel.values.limits import Policy
from budget_otel.values.refusals import Refusal
from budget_otel.values.usage import Remaining, Usage

# A key of the OpenTelemetry context, since thread instrumentation carries no other context variable.
RUN = create_key("budget_otel.run")

MAX_DEPTH = 100
MAX_REFUSALS = 100
#: Counters by which a process that has joined a run tells its owner what happened there.
CUT_SHORT = "cut_short"
TOOLS_OFF = "tools_off"

#: Every run that something in this process still refers to.
alive: WeakValueDictionary[str, "Run"] = WeakValueDictionary()


class Unfinished(Protocol):
    def run_closed(self) -> None:
        """Charge what is known so far."""


class Turns:
    """Tells when a model has asked only for refused tools, two turns in a row."""

    __slots__ = ("_last", "_streak", "refused")

    def __init__(self) -> None:
        self.refused = self._streak = 0
        self._last = 0, 0

    def next(self, admitted: int) -> bool:
        """Begin a turn, given the tool calls admitted so far."""
        last_admitted, last_refused = self._last
        self._last = admitted, self.refused
        if admitted == last_admitted and self.refused > last_refused:
            self._streak += 1
        elif admitted != last_admitted or self._streak >= 2:
            self._streak = 0
        return self._streak >= 2


class Run:
    """One use of a budget. It stays readable for as long as the caller keeps it."""

    # Names with an underscore are shared within the package, and hidden from users.

    #: Whether it was opened elsewhere, and joined.
    _remote = False

    def __init__(
        self,
        policy: Policy,
        parent: "Run | None",
        store: Store,
        window_key: str | None = None,
        *,
        run_id: str | None = None,
        opened: float | None = None,
    ) -> None:
        self.id = run_id or os.urandom(16).hex()
        self._policy = policy
        self._parent = parent
        self._store = store
        #: What this run has spent, and the account that its limits apply to. They differ in a window.
        self._own = self._limited = Account(self.id, policy, monotonic() if opened is None else opened)
        #: The accounts of the budgets that were given to tools, if this run is their home.
        self._tool_accounts: dict[str, Account] = {}
        #: The accounts of every enclosing run and of this one, outermost first.
        self._accounts: tuple[Account, ...] = (*parent._accounts, self._own) if parent else (self._own,)
        if window_key is not None:
            self._share_window(window_key)
        self._depth: int = parent._depth + 1 if parent else 1
        if self._depth > MAX_DEPTH:
            raise RuntimeError(f"Runs are nested more than {MAX_DEPTH} deep. Is an agent calling itself?")
        self._counts_repeats: bool = policy.repeats is not None or bool(parent and parent._counts_repeats)
        self._refusals: list[Refusal] = []
        self._turns = Turns()
        #: The ids and names of tool calls that were charged, and then paused for a person.
        self._paused: set[tuple[str | None, str]] = set()
        self._unfinished: set[Unfinished] = set()
        self._meter = metrics.active.budget(policy)
        self._tracer = spans.tracer()
        self._span: Span | None = None
        #: The context that the run was opened with, while it is open.
        self._context: Context | None = None
        #: The token of a `with` block that was left while an inner one was still open.
        self._left: Token[Context] | None = None
        self._stamp = {"budget.name": policy._label, "budget.run.id": self.id}
        if run_id is None:
            alive[self.id] = self
        else:
            self._remote = True

    def _share_window(self, key: str) -> None:
        own = self._own
        self._limited = mine = Account(key, self._policy, own.opened)
        own.limits, own.marks, own.window = {}, {}, None
        # An enclosing run may have this account too, even under another deploy's limits. Both must hold.
        outer = next((account for account in self._accounts if account.key == key), None)
        if outer is not None and (
            mine.shadow > outer.shadow or (mine.shadow, mine.limits) == (outer.shadow, outer.limits)
        ):
            self._limited = outer
            return
        if outer is not None and outer.shadow == mine.shadow:
            mine.limits = {
                **outer.limits,
                **{n: min(v, outer.limits.get(n, v)) for n, v in mine.limits.items()},
            }
        self._accounts = (*(account for account in self._accounts if account is not outer), mine)

    @property
    def used(self) -> Usage:
        """What this run, and the runs inside it, have been charged."""
        return usage_of(self._own, self._store)

    @property
    def remaining(self) -> Remaining:
        """What is left of this run's own limits. In a window, that follows the shared account."""
        account = self._limited
        self._store.read((account,))
        seconds = self._policy.seconds
        left = None if seconds is None else max(0.0, seconds - account.elapsed())
        return Remaining.of(account.limits, account.tally.used, left)

    @property
    def refusals(self) -> list[Refusal]:
        """The first 100 refusals in this run or one inside it, shadow refusals included."""
        return self._refusals[:MAX_REFUSALS]

    @property
    def cut_short(self) -> bool:
        """Whether a limit changed what happened in this run, or in one inside it."""
        own = self._own
        if not own.cut_short and self._store.blocking:
            self._store.read((own,))
            own.cut_short = own.cut_short or bool(own.tally.used.get(CUT_SHORT))
        return own.cut_short

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self._policy.name!r}>"

    def __str__(self) -> str:
        self._store.read((self._limited,))
        title = f"Run of {self._policy.name!r}{' (cut short)' if self.cut_short else ''}"
        return f"{title}\n{Reading(self._limited).table()}"

    def _outward(self) -> Iterator["Run"]:
        run: Run | None = self
        while run is not None:
            yield run
            run = run._parent

    def _home(self) -> "Run":
        """The run that keeps the accounts of budgets given to tools."""
        home = self
        for run in self._outward():
            if run._remote > home._remote:
                break
            if run._policy.window is None or home._policy.window is not None:
                home = run
        return home

    def _accounts_with(self, policies: Sequence[Policy]) -> tuple[Account, ...]:
        """The accounts that a tool with these budgets answers to."""
        home, accounts = self._home(), self._accounts
        for policy in policies:
            if policy.window is not None:
                if any(account.window and account.policy == policy for account in accounts):
                    continue
                raise RuntimeError(
                    f"Budget {policy.name!r} has a window: call this tool inside its run(key=...)"
                )
            account = home._account_of(policy.name)
            if account is None:
                new = Account(f"{home.id}:{policy._label}", policy, home._own.opened, all_tools=False)
                account = home._tool_accounts.setdefault(policy.name, new)
            if account.policy is not policy and account.policy._options() != policy._options():
                raise ValueError(
                    f"{policy!r} and {account.policy!r} meet in one run. A name is a budget's identity: "
                    "rename one of them, or use the same budget in both places."
                )
            if account not in accounts:
                accounts += (account,)
        return accounts

    def _record(self) -> str:
        entries = []
        for run in reversed(list(self._outward())):
            policy, account = run._policy, run._limited
            options = policy._options() | ({"window": policy._window} if policy.window else {})
            key = None if account is run._own else account.key
            age = monotonic() - account.opened
            entries.append(
                {"id": run.id, "name": policy.name, "options": options, "account": key, "age": age}
            )
        return json.dumps(entries, default=str)

    def _kept_accounts(self) -> Sequence[Account]:
        return [*self._accounts, *self._home()._tool_accounts.copy().values()]

    def _account_of(self, name: str) -> Account | None:
        return self._own if self._policy.name == name else self._tool_accounts.get(name)


def usage_of(account: Account, store: Store) -> Usage:
    store.read((account,))
    return Usage.of(account.tally.used.copy(), account.elapsed())
