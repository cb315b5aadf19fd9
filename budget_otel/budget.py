"""`Budget`: a policy, and the handle for its runs and accounts."""

from dataclasses import dataclass, field
from typing import NoReturn
from weakref import WeakValueDictionary

from budget_otel import gate
from budget_otel.runs import opening, scope, settings
from budget_otel.runs.context import current, run_in
from budget_otel.runs.run import usage_of
from budget_otel.runs.state import alive
from budget_otel.stores import Store
from budget_otel.stores.account import Account
from budget_otel.telemetry import metrics
from budget_otel.values.limits import Policy
from budget_otel.values.refusals import size
from budget_otel.values.usage import TOOL, Balance, Remaining, Usage, limit_of, shown
from budget_otel.values.windows import Key, account_key, reopening

_defined: WeakValueDictionary[str, "Budget"] = WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Budget(Policy):
    """An immutable set of limits, safe to keep at module level. Its name is its identity.

    `tool_calls`, `per_tool` and `repeats` bound tool executions; `model_calls`, `input_tokens`,
    `output_tokens` and `tokens` bound model requests; `usd` and `seconds` bound both. With no limits
    a budget only measures, and with `shadow=True` it only reports what it would have refused.
    """

    _last: opening.LastFinished = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "_last", opening.last_finished.setdefault(self.name, opening.LastFinished()))
        _defined.setdefault(self.name, self)
        metrics.active.budget(self)

    def __enter__(self) -> NoReturn:
        raise TypeError("Open a run of the budget: `with budget.run():`")

    def __exit__(self, *error: object) -> None: ...

    def run(self, key: Key | None = None) -> scope.RunScope:
        """Open a run with fresh counts: `with`, `async with`, or as a decorator on an entry point.

        A budget with a window needs a `key`. All runs with one key share an account.
        """
        if callable(key):
            raise TypeError("As a decorator, run needs its parentheses: @budget.run()")
        return scope.RunScope(self, None if key is None and self.window is None else self._account_key(key))

    def balance(self, key: Key) -> Balance:
        """A key's account in the current window, read without making a call."""
        account, store = self._window_account(key)
        gate.read(store, [account], strict=True)
        assert account.window is not None
        used = account.tally.used.copy()
        return Balance(
            Usage.of(used),
            Remaining.of(self.terms.limits, used),
            reopening(account.window, account.tally.ends),
        )

    def instructions(self) -> str:
        """The limits, stated for a system prompt. It is empty for a shadow budget, or one with no limits."""
        sizes = [
            size(limit_of(name), shown(name, n), name.removeprefix(TOOL))
            for name, n in self.terms.limits.items()
        ]
        if self.repeats is not None:
            sizes.append(size("repeats", self.repeats, "any one tool"))
        if self.seconds is not None:
            sizes.append(size("seconds", self.seconds))
        if self.shadow or not sizes:
            return ""
        return (
            f"You have a budget of at most {', '.join(sizes)}. Use it sparingly; if a call is refused, "
            "do not retry it, and answer from what you already have."
        )

    @property
    def used(self) -> Usage:
        """This budget's account in the active run; outside a run, in the last finished run that used it."""
        found = self._find()
        return usage_of(*found) if found else Usage.of({})

    @property
    def call_count(self) -> int:
        """Tool calls plus model calls, in the account that `used` reads."""
        used = self.used
        return used.tool_calls + used.model_calls

    def reset(self, key: Key | None = None) -> None:
        """Clear the account that `used` reads, or a key's account in the window. A run's clock goes on."""
        if found := self._find() if key is None else self._window_account(key):
            _reset(*found)

    def reset_all(self) -> None:
        """Clear this budget's accounts in every run of this process."""
        for reference in alive.valuerefs():
            # A store that `setup` has since replaced may be gone, and its runs with it.
            run = reference()
            if (
                run
                and (run.own.closed is None or run.store is settings.store())
                and (account := run.account_of(self.name))
            ):
                _reset(account, run.store)
        if self._last.found:
            _reset(*self._last.found)

    def _account_key(self, key: Key | None) -> str:
        if self.window is None:
            raise ValueError(f'A key needs a window, as in Budget({self.name!r}, ..., window="day")')
        return account_key(self.name, self.terms.window, key)

    def _window_account(self, key: Key) -> tuple[Account, Store]:
        account, store = Account(self._account_key(key), self, 0), settings.store()
        opening.check_chosen(store, self)
        return account, store

    def _find(self) -> tuple[Account, Store] | None:
        active = run_in(current())
        if active is None:
            return self._last.found
        for run in active.outward():
            if account := run.account_of(self.name):
                return account, run.store
        return None


def _reset(account: Account, store: Store) -> None:
    store.reset(account)
    account.marks, account.tools_off = (
        dict(account.policy.terms.marks) if account.limits or account.policy.window is None else {},
        None,
    )


def declare_all() -> None:
    """Give every budget its series, at 0, in the active registry."""
    for reference in _defined.valuerefs():
        if budget := reference():
            metrics.active.budget(budget)
