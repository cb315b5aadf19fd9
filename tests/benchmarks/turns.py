"""The tool turns that an agent gets, beside those of a limiter that knows every count ahead."""

import json
import random
from dataclasses import replace
from decimal import Decimal

from budget_otel import Budget, BudgetExceeded, traced_budget
from budget_otel.providers.results import MARKER
from examples.scripted_model import ANSWER, ScriptedModel
from tests.support.talks import (
    GREEDY,
    KINDS,
    ChatTalk,
    ConverseTalk,
    GeminiTalk,
    MessagesTalk,
    ResponsesTalk,
    RunnerTalk,
    text,
)

_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA" * 500}}
#: The loop, its options, and whether the provider has a counting endpoint.
WAYS = {
    "Messages": (MessagesTalk, {}, True),
    "Messages, cached": (MessagesTalk, {"cache": True}, True),
    "Messages, cached, no counting": (MessagesTalk, {"cache": True}, False),
    "Messages, images": (MessagesTalk, {}, True),
    "Messages, cached, in a thread": (RunnerTalk, {"cache": True}, True),
    "Responses": (ResponsesTalk, {}, True),
    "Responses, held by the provider": (ResponsesTalk, {"thread": True}, True),
    "Chat, no counting": (ChatTalk, {}, False),
    "Gemini": (GeminiTalk, {}, True),
    "Converse": (ConverseTalk, {}, True),
}
_MOST = 16


def drawn(way, dice):
    """A system prompt, a tool's result, a limit, and the most turns that it can safely pay for."""
    kind, options, _ = WAYS[way]
    script = dice.choice(KINDS)
    system, result = (
        text(dice.choice([4_000, 30_000, 90_000])),
        text(dice.choice([1_000, 6_000, 20_000]), script),
    )
    result = [{"type": "text", "text": result}, _IMAGE] if "images" in way else result
    with ScriptedModel([*[GREEDY] * _MOST, replace(GREEDY, tools=[])]) as free:
        (talk := kind(free, system, **options)).converse(lambda: result)
    cold = [(each.input_tokens * talk.cold + 256 * talk.rate) / 1e6 for each in free.billed]
    needs = [float(sum(free.bills[:n])) + cold[n] for n in range(_MOST + 1)]
    usd = Decimal(f"{dice.uniform(needs[2], needs[-1]):.4f}")
    return system, result, usd, sum(need <= usd for need in needs) - 1


def workload(way, dice):
    """Our turns, the best possible, and whether the run had an answer."""
    (kind, options, counts), (system, result, usd, best) = WAYS[way], drawn(way, dice)
    look = traced_budget(name="look")(lambda: result)
    with ScriptedModel(GREEDY) as server, Budget("q", usd=usd).run() as run:
        server.counts_tokens = counts
        try:
            answered = kind(server, system, **options).converse(look) == ANSWER
        except BudgetExceeded:
            answered = False
    assert run.used.usd == server.bill <= usd
    trimmed = MARKER.strip() in json.dumps(server.requests[-1:])
    return max(0, len(server.requests) - 1 - trimmed), best, answered


def turns(each=12):
    dice, rows = random.Random(7), []
    for way in WAYS:
        rows.append(
            row := [sum(column) for column in zip(*(workload(way, dice) for _ in range(each)), strict=True)]
        )
        print(f"| {way} | {row[0]} of {row[1]} ({row[0] / row[1]:.0%}) | {row[2]} of {each} |")
    ours, best, answered = map(sum, zip(*rows, strict=True))
    print(f"| All | {ours} of {best} ({ours / best:.0%}) | {answered} of {each * len(WAYS)} |")
