"""What a run has lately been charged, so that a later report of the same usage is not charged again."""

import time
from collections import deque
from typing import NamedTuple
from weakref import WeakKeyDictionary

from budget_otel.models.spend import Model, Spend
from budget_otel.runs.state import RunState

_KEPT_A_RUN = 256
#: The reporter of a request that a transport, an adapter or a wrapper admitted.
GATE = "gate"


class Receipt(NamedTuple):
    model: Model
    spend: Spend
    cost: int
    time: int
    #: Those that have reported this request. One that reports the same counts again has seen another.
    reporters: set[str]


_receipts: WeakKeyDictionary[RunState, deque[Receipt]] = WeakKeyDictionary()


def keep(run: RunState, reporter: str, model: Model, spend: Spend, cost: int) -> None:
    if (kept := _receipts.get(run)) is None:
        kept = _receipts.setdefault(run, deque(maxlen=_KEPT_A_RUN))
    kept.appendleft(Receipt(model, spend, cost, time.time_ns(), {reporter}))


def with_id(run: RunState, response_id: str | None) -> Receipt | None:
    kept = _receipts.get(run, deque()).copy() if response_id else ()
    return next((each for each in kept if each.spend.id == response_id), None)


def find(run: RunState, reporter: str, model: Model, spend: Spend, since: int = 0) -> Receipt | None:
    """The receipt with this response's id, or else one with its counts from after the time `since`."""
    kept = _receipts.get(run, deque()).copy()
    unreported = (each for each in kept if each.time >= since and reporter not in each.reporters)
    found = with_id(run, spend.id) or next((each for each in unreported if _agree(each, model, spend)), None)
    if found is not None:
        found.reporters.add(reporter)
    return found


def covers(run: RunState, reporter: str, model: Model, since: int) -> bool:
    """Whether another layer saw a request to this model after `since`, which is new to this reporter."""
    for each in _receipts.get(run, deque()).copy():
        if each.time >= since and reporter not in each.reporters and each.model.could_be(model):
            each.reporters.add(reporter)
            return True
    return False


def _agree(receipt: Receipt, model: Model, spend: Spend) -> bool:
    seen = receipt.spend
    if (
        seen.id and spend.id and GATE not in receipt.reporters
    ):  # Only a library above the wire renames a reply.
        return False
    # A reply in steps shows the caller the counts of its own model's steps alone.
    own = [step for step in seen.steps if step.model is None]
    return any(
        spend.output == sum(part.output for part in parts)
        and spend.input
        in (sum(part.input for part in parts), sum(p.input - p.cache_read - p.cache_write for p in parts))
        for parts in ([seen], own)
        if parts
    ) and (receipt.model.could_be(model) or Model(seen.model or receipt.model.name).could_be(model))
