"""Opens and closes runs."""

from time import monotonic
from weakref import WeakValueDictionary

from opentelemetry.context import Context, set_value
from opentelemetry.trace import set_span_in_context

from budget_otel import gate
from budget_otel.runs import patches, settings, threads
from budget_otel.runs.activity import Activity
from budget_otel.runs.context import run_in, with_run
from budget_otel.runs.report import Reading
from budget_otel.runs.run import CUT_SHORT, RUN, Run
from budget_otel.stores import UNRESOLVED, Store
from budget_otel.stores.account import Account
from budget_otel.stores.waiting import in_thread
from budget_otel.telemetry import metrics, spans
from budget_otel.values import names
from budget_otel.values.limits import UNSCOPED, Policy
from budget_otel.values.refusals import error_for


class LastFinished:
    """A budget's account in the last run that finished. It lives as long as a `Budget` of that name."""

    found: tuple[Account, Store] | None = None


last_finished: WeakValueDictionary[str, LastFinished] = WeakValueDictionary()


def unscoped(context: Context) -> tuple[Run, Context]:
    """A run for one call that was made outside any. It has no span, and is not counted as a run."""
    threads.follow()
    metrics.add(metrics.active.families.unscoped)
    run = Run(UNSCOPED, None, settings.store())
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
        self._asked_at = monotonic()

    def _was_open(self, run: Run) -> bool:
        """A generator's run starts at its first step, but belongs to the runs that it was called in."""
        return run._own.closed is None or run._own.closed > self._asked_at

    def start(self) -> None:
        patches.for_runs()
        if not patches.transports.on and self.policy._governs_requests:
            patches.intercept()
        parent = run_in(self.context)
        if parent is not None and not parent._remote and not self._was_open(parent):
            parent = next(
                (each for each in parent._outward() if not each._remote and self._was_open(each)), None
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
        accounts, store, own, limited = close(run), run._store, run._own, run._limited
        store.withdraw(run, joinable=settings.active.join_baggage)
        every = accounts if limited is own else (*accounts, limited)
        store.read(every)
        own.cut_short = own.cut_short or bool(own.tally.used.get(CUT_SHORT))
        gate.review(run, every)
        reading = window = Reading(own)
        if limited is not own:
            window = Reading(limited)
            reading.allowed = window.allowed
        run._meter.measured(reading.used, window.shares())
        for account in accounts:
            _finished(account, store, measure=account is not own)
        if reading.is_blind():
            run._meter.unmetered()
        failed = error is not None and not isinstance(error, GeneratorExit)
        run._meter.closed("cut_short" if own.cut_short else "error" if failed else "completed")
        if run._span is not None:
            spans.end(run._span, error, {**reading.attributes(), "budget.cut_short": own.cut_short})

    async def finish_async(self, error: BaseException | None, result: object = None) -> None:
        if self.run is not None and self.run._store.blocking:
            await in_thread(lambda: self.finish(error))
        else:
            self.finish(error)


def _finished(account: Account, store: Store, *, measure: bool) -> None:
    policy = account.policy
    if measure:
        reading = Reading(account)
        metrics.active.budget(policy).measured(reading.used, reading.shares())
    if policy.per_tool:
        names.report_unknown(policy.name, policy.per_tool)
    if (slot := last_finished.get(policy.name)) is not None:
        slot.found = account, store


def check_chosen(store: Store, policy: Policy) -> None:
    if not store.chosen:
        raise RuntimeError(
            f"Budget {policy.name!r} has a window, which the default store would forget on a restart and not "
            'share with other processes. Choose one: setup(store="sqlite:///budgets.db"), a Redis URL, or '
            '"memory://" (after any fork).'
        )
