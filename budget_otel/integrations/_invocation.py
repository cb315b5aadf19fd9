"""The runs that an adapter opens for one invocation of an agent."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opentelemetry.context import Context
from opentelemetry.trace import get_current_span, set_span_in_context

from budget_otel import gate
from budget_otel.budget import Budget
from budget_otel.integrations._models import governed
from budget_otel.models.request import Adapter
from budget_otel.runs.activity import Activity
from budget_otel.runs.context import current, inside, store_in, with_run
from budget_otel.runs.opening import Opening
from budget_otel.values.limits import Policy


def checked(budgets: tuple[Budget, ...]) -> tuple[Budget, ...]:
    for budget in budgets:
        if not isinstance(budget, Budget):
            raise TypeError(f"An adapter takes Budget objects, without .run(), got {type(budget).__name__}")
        if budget.window is not None:
            raise ValueError(
                f"Budget {budget.name!r} needs a key: open `with budget.run(key=...)` around the agent"
            )
    return budgets


class Invocation(Activity):
    """Nested runs that are not tied to a `with` block, since a framework's hooks are not either."""

    def __init__(self, policies: Sequence[Policy], adapter: Adapter | None = None) -> None:
        """With `adapter`, every model request that is made inside is governed."""
        self._policies, self._adapter = policies, adapter
        self.context = self._outer = current()
        self._open: list[Opening] = []
        self._inner: Opening | None = None

    def start(self) -> None:
        self.context = self.open().applied(self.context)

    async def start_async(self) -> None:
        self.context = (await self.open_async()).applied(self.context)

    def finish(self, error: BaseException | None, result: object = None) -> None:
        self.close(error)

    def open(self) -> "Invocation":
        for policy in self._policies:
            self._inner = Opening(policy, None, self._inner.context if self._inner else self._outer)
            self._open.append(self._inner)
            self._inner.start()
        return self

    async def open_async(self) -> "Invocation":
        try:
            return await gate.off_loop(store_in(self._outer), self.open) if self._policies else self
        except BaseException as error:
            self.close(error)
            raise

    def applied(self, context: Context) -> Context:
        """A hook's context, inside these runs. A span that the framework has opened since stays current."""
        if self._adapter is not None:
            context = governed(self._adapter, context)
        if self._inner is None or (run := self._inner.run) is None:
            return context
        if run.span is not None and get_current_span(context) is get_current_span(self._outer):
            context = set_span_in_context(run.span, context)
        return with_run(run, context)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with inside(self.applied(current())):
            yield

    @contextmanager
    def spanned(self) -> Iterator[None]:
        """Enter the runs, and close them at the end of the block."""
        try:
            with self.entered():
                yield
        except BaseException as error:
            self.close(error)
            raise
        self.close()

    def close(self, error: BaseException | None = None) -> None:
        """Close once, without waiting for the store. Later work still answers to the runs."""
        while self._open:
            self._open.pop().finish(error, wait=False)
