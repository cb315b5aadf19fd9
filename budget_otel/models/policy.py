"""The policy for a model request: its worst case, its clamp, and whether it is the last."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from budget_otel.models import estimate, prices
from budget_otel.models.prices import MILLION
from budget_otel.models.spend import Model, number
from budget_otel.runs.run import TOOLS_OFF, Run
from budget_otel.stores.account import Account, Denial
from budget_otel.values.usage import TOKEN_COUNTERS, Amounts

USEFUL_REPLY = 256
HELD = (*TOKEN_COUNTERS, "usd")

# A request without a cap is held at the most that its model can write. A cap above that is rejected.
_LONGEST_REPLY = {
    "gpt-3.5": 4_096,
    "gpt-4-": 4_096,
    "gpt-4o": 16_384,
    "gpt-4.1": 32_768,
    "gpt-5-chat": 16_384,
    "gpt-5": 128_000,
    "o3-": 100_000,
    "o4-": 100_000,
}
_LONGEST_OF_ANY = 128_000
_SAFE_CAP = 16_384
_MIN_THINKING = 1_024


@dataclass
class Ask:
    """A request, as an adapter describes it."""

    model: Model
    #: Gives the request as JSON-like data. It is called only if a limit needs an estimate.
    content: Callable[[], Any]
    #: The output cap that the caller set.
    cap: int | None = None
    #: Whether the request defines tools, and whether it leaves the model free to go on calling them.
    has_tools: bool = False
    may_call_tools: bool = False
    #: The response that this request continues on the provider's side.
    continues: str | None = None
    replies: int = 1
    embedding: bool = False
    streams: bool = False
    can_clamp: bool = True
    #: The models that may answer in its place.
    fallbacks: Sequence[Model] = ()

    @cached_property
    def input(self) -> estimate.Input:
        tokens, cache = estimate.input_of(self.content(), self.model.name)
        if self.continues:
            tokens += estimate.recall(self.continues).tokens
        elif self.has_tools:
            tokens += estimate.TOOL_PROMPT
        return estimate.Input(tokens, cache)


class Grant(NamedTuple):
    """How an adapter must change a request before sending it."""

    #: A lower output cap.
    cap: int | None = None
    tools_off: bool = False
    one_tool_at_a_time: bool = False
    #: The seconds that are left.
    timeout: float | None = None


class WorstCase:
    """A request's greatest possible amounts, as a function of its output cap."""

    def __init__(self, tokens: int, replies: int, input_cost: int, output_rate: int, output: int = 0) -> None:
        # For each counter, in millionths: a fixed part, and a part for each token of the cap.
        self._lines = {
            "input_tokens": (tokens * MILLION, 0),
            "output_tokens": (output * MILLION, replies * MILLION),
            "tokens": ((tokens + output) * MILLION, replies * MILLION),
            "usd": (input_cost, replies * output_rate),
        }

    @classmethod
    def of(cls, ask: Ask, accounts: Sequence[Account]) -> "WorstCase":
        tokens, cache = ask.input
        input_cost = output_rate = 0
        priced = [account for account in accounts if "usd" in account.limits]
        # Of a model with no name, a layer further in may know the price.
        for model in (ask.model, *ask.fallbacks) if priced and ask.model != Model() else ():
            rates = prices.rates(model, tokens) or _assumed(model, priced)
            may_write = cache or model.provider != "anthropic"  # Other providers cache unasked.
            written = rates.cache_write_1h if cache == "1h" else rates.cache_write if may_write else 0
            input_cost = max(input_cost, tokens * max(rates.input, written) + rates.request)
            output_rate = max(output_rate, rates.output)
        return cls(tokens, ask.replies, input_cost, output_rate)

    def amounts(self, cap: int) -> Amounts:
        return {name: -(-(fixed + each * cap) // MILLION) for name, (fixed, each) in self._lines.items()}

    def affordable(
        self, accounts: Sequence[Account], set_aside: Callable[[Account, str], int]
    ) -> tuple[float, Denial | None]:
        """The highest cap that what is left pays for, and the limit that sets it. It may be negative."""
        best: tuple[float, Denial | None] = math.inf, None
        for account, counter in _enforced(accounts):
            tally, (fixed, each) = account.tally, self._lines[counter]
            left = account.limits[counter] - tally.used[counter] - set_aside(account, counter)
            room = left * MILLION - fixed
            cap = -1 if room < 0 else room // each if each else math.inf
            if cap < best[0]:
                best = cap, Denial(account, counter, account.limits[counter], tally.used[counter])
        return best

    def leaves_room_for_another(self, accounts: Sequence[Account], useful: int) -> bool:
        least = self.amounts(useful)
        return all(a.limits[name] - a.tally.used[name] >= 2 * least[name] for a, name in _enforced(accounts))


def _assumed(model: Model, priced: Sequence[Account]) -> prices.Rates:
    for account in priced:
        if not account.shadow:
            raise RuntimeError(
                f"No price is known for the model {model.name!r}, so the usd limit of "
                f"{account.policy.name!r} could not hold. Give its dollars for a million tokens: "
                f'setup(prices={{{model.name!r}: {{"input_mtok": 3, "output_mtok": 15}}}})'
            )
    return prices.ASSUMED


def needs_hold(accounts: Sequence[Account]) -> bool:
    return any(counter in account.limits for account in accounts for counter in HELD)


def _enforced(accounts: Sequence[Account]) -> Iterator[tuple[Account, str]]:
    return ((a, counter) for a in accounts if not a.shadow for counter in HELD if counter in a.limits)


def reply_bounds(ask: Ask) -> tuple[int, int]:
    """The output to hold at first, and the highest cap that a clamp may set."""
    if ask.embedding:
        return 0, 0
    if ask.cap is not None:
        return ask.cap, ask.cap
    known = next((n for family, n in _LONGEST_REPLY.items() if f"{ask.model.name}-".startswith(family)), None)
    return known or _LONGEST_OF_ANY, known or _SAFE_CAP


def thinking_within(thinking: Any, cap: int) -> dict[str, Any] | None:
    """Anthropic's thinking settings for a lowered cap, if they must change to leave room for a reply."""
    room = cap - USEFUL_REPLY
    if number(thinking, "budget_tokens") <= max(room, 0):
        return None
    return {**thinking, "budget_tokens": room} if room >= _MIN_THINKING else {"type": "disabled"}


def is_last(run: Run, accounts: Sequence[Account], worst: WorstCase | None, useful: int) -> bool:
    """Whether the request that was just admitted must be answered without tools."""
    stuck = run._turns.next(run._own.tally.used["tool_calls"])
    for account in accounts:
        if account.shadow:
            continue
        if (
            account.tools_off == account.tally.ends
            or account.tally.used.get(TOOLS_OFF)
            or account.limits.get("model_calls", math.inf) <= account.tally.used["model_calls"]
        ):
            return True
    return stuck or (worst is not None and not worst.leaves_room_for_another(accounts, useful))
