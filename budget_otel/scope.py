"""Opens and closes runs."""

from collections.abc import Callable
from time import monotonic
from types import TracebackType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from opentelemetry.context import Context, attach, detach, get_current, set_value
from opentelemetry.trace import set_span_in_context

from budget_otel import gate, names, settings, threads
from budget_otel.activity import Activity
from budget_otel.context import run_in, with_run
from budget_otel.policy import Policy
from budget_otel.refusal import error_for
from budget_otel.run import CUT_SHORT, RUN, Run, elapsed
from budget_otel.stores import UNRESOLVED, Store
from budget_otel.stores.account import Account
from budget_otel.stores.memory import MemoryStore
from budget_otel.telemetry import metrics, spans
from budget_otel.usage import COUNTERS, TOKEN_COUNTERS, TOOL, limit_of, plain
from budget_otel.waiting import in_thread
from budget_otel.wrapping import check_wrappable, wrap

F = TypeVar("F", bound=Callable[..., Any])

_UNSCOPED = Policy("unscoped")
_TOOLS_ON_SPAN = 20  # A span has room for 128 attributes.


class Latest:
    """A budget's account in the last run that finished. It lives as long as a `Budget` of that name."""

    found: tuple[Account, Store] | None = None


latest: WeakValueDictionary[str, Latest] = WeakValueDictionary()


def unscoped(context: Context) -> tuple[Run, Context]:
    """A run for one call that was made outside any. It has no span, and is not counted as a run."""
    threads.follow()
    metrics.add(metrics.active.families.unscoped)
    run = Run(_UNSCOPED, None, settings.store())
    return run, set_value(RUN, run, context)


def close(run: Run) -> tuple[Account, ...]:
    """Stop a run's clock and charge its unfinished work. Returns the accounts that it owns."""
    accounts = (run._own, *run._tool_accounts.values())
    now, run._context = monotonic(), None
    for account in accounts:
        account.closed = now
    for unfinished in list(run._unfinished):
        unfinished.run_closed()
    return accounts


class Opening(Activity):
    """The life of one run."""

    def __init__(self, policy: Policy, window_key: str | None, context: Context) -> None:
        self.policy, self.window_key = policy, window_key
        self.context = context
        self.run: Run | None = None

    def start(self) -> None:
        threads.follow()
        parent = run_in(self.context)
        if parent is not None and not parent._remote and parent._own.closed is not None:
            parent = next(
                (each for each in parent._outward() if not (each._remote or each._own.closed)), None
            )
        if parent is not None and parent._own.key == UNRESOLVED:
            # A run opened here would never learn its caller's limits, nor pass them on.
            denials = gate.admit(parent, parent._accounts, {})
            raise error_for(gate.refuse(parent, denials, ("run", self.policy._label), None))
        store = parent._store if parent else settings.store()
        if self.window_key is not None:
            check_chosen(store, self.policy)
        self.run = run = Run(self.policy, parent, store, self.window_key)
        run._meter.opened()
        store.publish(run)
        self.context = with_run(run, self.context)
        if run._tracer is not None:
            run._span = spans.start(run._tracer, f"budget.run {self.policy._label}", self.context, run._stamp)
            if run._span is not None:
                self.context = set_span_in_context(run._span, self.context)
                run._context = self.context

    def finish(self, error: BaseException | None, result: object = None) -> None:
        run = self.run
        if run is None:
            return
        accounts = close(run)
        store, own = run._store, run._own
        store.withdraw(run)
        if settings.active.join_baggage and isinstance(store, MemoryStore):
            store.keep(run)
        every = accounts if run._limited is own else (*accounts, run._limited)
        store.read(every)
        own.cut_short = own.cut_short or bool(own.tally.used.get(CUT_SHORT))
        gate.review(run, every)
        for account in accounts:
            _measure(account, run._limited if account is own else account)
            if account.policy.per_tool:
                names.report_unknown(account.policy.name, account.policy.per_tool)
            if (slot := latest.get(account.policy.name)) is not None:
                slot.found = account, run._store
        if _blind(run):
            run._meter.unmetered()
        failed = error is not None and not isinstance(error, GeneratorExit)
        run._meter.closed("cut_short" if own.cut_short else "error" if failed else "completed")
        if run._span is not None:
            spans.annotate(run._span, _summary(run))
            spans.end(run._span, error)

    async def finish_async(self, error: BaseException | None, result: object = None) -> None:
        if self.run is not None and self.run._store.blocking:
            await in_thread(lambda: self.finish(error))
        else:
            self.finish(error)


def check_chosen(store: Store, policy: Policy) -> None:
    if not store.chosen:
        raise RuntimeError(
            f"Budget {policy.name!r} has a window, which the default store would forget on a restart and not "
            'share with other processes. Choose one: setup(store="sqlite:///budgets.db"), a Redis URL, or '
            '"memory://" (after any fork).'
        )


def _blind(run: Run) -> bool:
    """Whether tools ran under model limits with no sign of the model that must have asked for them."""
    used, limits = run._own.tally.used, run._limited.limits
    if not used["tool_calls"] or used["model_calls"] or used["tokens"]:
        return False
    return any(name in limits for name in ("model_calls", *TOKEN_COUNTERS)) or (
        "usd" in limits and not used["usd"]
    )


def _readings(account: Account) -> tuple[dict[str, float], dict[str, float]]:
    """What an account used, and what it allowed, by counter."""
    used: dict[str, float] = {**account.tally.used, "seconds": elapsed(account)}
    allowed: dict[str, float] = {**account.limits}
    if account.policy.seconds is not None:
        allowed["seconds"] = account.policy.seconds
    if account.repeats is not None:
        allowed["repeats"] = account.repeats
        used["repeats"] = max(account.tally.repeats.copy().values(), default=0)
    return used, allowed


def _measure(account: Account, limited: Account) -> None:
    used, allowed = _readings(limited)
    shares: dict[str, float] = {}
    for counter, size in allowed.items():
        if size:
            limit = limit_of(counter)
            shares[limit] = max(shares.get(limit, 0), used.get(counter, 0) / size)
    metrics.active.budget(account.policy).measured(
        used if account is limited else _readings(account)[0], shares
    )


def _summary(run: Run) -> dict[str, Any]:
    used, allowed = _readings(run._own)
    if run._limited is not run._own:
        allowed = _readings(run._limited)[1]
    attributes: dict[str, Any] = {}
    tools = sorted([name for name in allowed if name.startswith(TOOL)], key=lambda name: -used.get(name, 0))
    for counter in (*COUNTERS, "repeats", "seconds", *tools[:_TOOLS_ON_SPAN]):
        if counter in allowed or used.get(counter):
            name = f"per_tool.{counter.removeprefix(TOOL)}" if counter.startswith(TOOL) else counter
            attributes[f"budget.{name}.used"] = plain(counter, used.get(counter, 0))
            if counter in allowed:
                attributes[f"budget.{name}.allowed"] = plain(counter, allowed[counter])
    attributes["budget.cut_short"] = run._own.cut_short
    return attributes


def _local_run() -> Run | None:
    return get_current().get(RUN)  # type: ignore[return-value]


class RunScope:
    """What `budget.run()` returns: a context manager, sync or async, and a decorator."""

    def __init__(self, policy: Policy, window_key: str | None) -> None:
        self._policy, self._window_key = policy, window_key
        self._opening: Opening | None = None

    def __call__(self, function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(self(function.__func__))
        check_wrappable(function)
        wrapped: F = wrap(
            function, lambda context, _args, _kwargs: Opening(self._policy, self._window_key, context)
        )
        return wrapped

    def __enter__(self) -> Run:
        opening = self._prepare()
        try:
            opening.start()
        except BaseException as error:
            opening.finish(error)
            raise
        return self._attach(opening)

    async def __aenter__(self) -> Run:
        opening = self._prepare()
        try:
            await opening.start_async()
        except BaseException as error:
            await opening.finish_async(error)
            raise
        return self._attach(opening)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._detach().finish(error)

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._detach().finish_async(error)

    def _prepare(self) -> Opening:
        if self._opening is not None:
            raise RuntimeError("This run is already open. Call budget.run() again for each `with` block.")
        return Opening(self._policy, self._window_key, get_current())

    def _attach(self, opening: Opening) -> Run:
        assert opening.run is not None
        self._opening, self._token = opening, attach(opening.context)
        return opening.run

    def _detach(self) -> Opening:
        opening, self._opening = self._opening, None
        assert opening is not None
        run, current = opening.run, _local_run()
        if run is not None and current is not None and current is not run and run in current._outward():
            # Interleaved generators leave their blocks out of order. The inner block detaches both.
            run._left = self._token
            return opening
        detach(self._token)
        while (run := _local_run()) is not None and run._left is not None:
            token, run._left = run._left, None
            detach(token)
        return opening
