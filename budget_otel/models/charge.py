"""The tokens and dollars of one request: held at first, and then replaced by what was spent."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache

from budget_otel import gate
from budget_otel.models import prices
from budget_otel.models.spend import UNKNOWN, Model, Spend
from budget_otel.runs.run import Run
from budget_otel.stores.account import Account, Hold
from budget_otel.values import names
from budget_otel.values.usage import Amounts

_log = logging.getLogger("budget_otel")


class Charge:
    def __init__(self, run: Run, accounts: Sequence[Account], model: Model, *, paid: bool = False) -> None:
        """A request that is `paid` has had a fixed price charged, in place of the price of its tokens."""
        self.run, self.accounts, self.model, self.paid = run, accounts, model, paid
        self.hold_id = os.urandom(8).hex()
        self.held: Amounts = {}
        self._so_far: Callable[[], Spend] | None = None
        self._posted: Amounts = {}
        self._metered = True
        self._unsettled = [True]
        self._settled = False
        self._due: deque[tuple[Amounts, bool]] = deque()
        self._posting = threading.Lock()

    @property
    def is_open(self) -> bool:
        return bool(self._unsettled)

    def outlast(self, so_far: Callable[[], Spend]) -> None:
        """The usage may come after the run has closed. `so_far` then gives what to charge meanwhile."""
        self._so_far = so_far
        self.run._unfinished.add(self)

    def run_closed(self) -> None:
        """Charge what is known so far. The rest of the hold stays, since the reply may still be coming."""
        if (so_far := self._so_far) is not None:
            self._post(self._amounts(so_far(), metered=False), final=False)

    def settle(self, spend: Spend | None, *, metered: bool = True, label: str = UNKNOWN) -> int | None:
        """Charge the usage, if any, and release the hold. Returns the cost, or `None` if this came second."""
        try:
            self._unsettled.pop()
        except IndexError:
            return None
        self._so_far = None
        self.run._unfinished.discard(self)
        amounts = self._amounts(spend or Spend(), metered)
        self._post(amounts, final=True)
        if spend is not None:
            name = self.model.name if self.model.name != UNKNOWN else spend.model or label
            fresh = spend.input - spend.cache_read - spend.cache_write
            tokens = fresh, spend.output, spend.cache_read, spend.cache_write
            self.run._meter.spent(("model", names.tidy(name)), tokens, amounts["usd"])
        return amounts["usd"]

    def _amounts(self, spend: Spend, metered: bool) -> Amounts:
        tokens = spend.input + spend.output
        cost = 0 if self.paid or not (tokens or spend.fees) else prices.cost(self.model, spend)
        if cost is None and any("usd" in account.limits for account in self.accounts):
            cost, metered = prices.ASSUMED.cost(spend), False
            _report_unpriced(names.tidy(self.model.name))
        if self._metered and (not metered or "images" in spend.fees):  # No reply says what an image cost.
            self._metered = False
            self.run._meter.unmetered()
        return {
            "input_tokens": spend.input,
            "output_tokens": spend.output,
            "tokens": tokens,
            "usd": cost or 0,
        }

    def _post(self, total: Amounts, *, final: bool) -> None:
        """Post in order, and never wait: a reader, a closing run and the collector may all be here."""
        self._due.append((total, final))
        while self._due and self._posting.acquire(blocking=False):
            try:
                while self._due:
                    self._bring_up_to(*self._due.popleft())
            finally:
                self._posting.release()

    def _bring_up_to(self, total: Amounts, final: bool) -> None:
        if self._settled:
            return
        due = {name: n - self._posted.get(name, 0) for name, n in total.items()}
        held, self._posted, self._settled = self.held, total, final
        self.held = {} if final else {name: max(0, n - due[name]) for name, n in held.items()}
        if held or any(due.values()):
            gate.settle(self.run, self.accounts, due, Hold(self.hold_id, self.held, {}) if held else None)


@lru_cache(maxsize=256)
def _report_unpriced(model: str) -> None:
    _log.warning(
        "No price is known for the model %r, so it is charged at a high assumed one. Use setup(prices=...).",
        model,
    )
