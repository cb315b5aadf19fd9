"""The size of a request: what the provider has reported of its conversation, and an estimate of the rest."""

from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

from budget_otel.models import estimate
from budget_otel.models.spend import Model, Spend
from budget_otel.values.recent import Recent

#: For the words of a last answer, and for what a change of settings adds to a prompt that was counted.
MARGIN = 96
_MAX_CONVERSATIONS = 40_000
_CACHE_SECONDS = {"": 300, "5m": 300, "1h": 3_600}


class Size(NamedTuple):
    tokens: int
    #: The dearest cache write that the request asks for: "", "5m" or "1h".
    cache: str = ""
    #: The part of `tokens` that is only estimated, and the part that is likely to be read from a cache.
    guessed: int = 0
    cached: int = 0
    #: The longest reply that the conversation has had.
    output: int = 0
    #: The digests of all of the request, and of its settings alone.
    digest: int = 0
    settings: int = 0

    def counted(self, tokens: int) -> "Size":
        """Providers say that a count may differ a little from the bill."""
        return self._replace(
            tokens=tokens + tokens // 200 + MARGIN, guessed=0, cached=min(self.cached, tokens)
        )


class Known(NamedTuple):
    """A conversation as of one request or response. It has digests and counts, and no text."""

    tokens: int
    has_tools: bool = True
    cached: int = 0
    cached_until: float = 0
    output: int = 0
    settings: int = 0


_known: Recent[int | str, Known] = Recent(_MAX_CONVERSATIONS)


def measure(parts: Sequence[Any], model: Model, continues: str | None, preamble: int) -> Size:
    """`parts` has the request's settings and then each turn. `preamble` is what the provider adds to them."""
    inputs = [estimate.input_of(part, model.name) for part in parts]
    digest, known, first_new = hash((model, continues)), recall(continues) if continues else Known(0), 0
    if continues and known.settings == inputs[0].digest:
        first_new = 1
    for place, each in enumerate(inputs, 1):
        digest = hash((digest, each.digest))
        if found := _known.get(digest):
            known, first_new = found, place
    guessed = sum(each.tokens for each in inputs[first_new:]) + (0 if known.tokens else preamble)
    caches = {each.cache for each in inputs}
    return Size(
        known.tokens + guessed + MARGIN * bool(known.tokens and preamble),
        "1h" if "1h" in caches else max(caches),
        guessed,
        known.cached if monotonic() < known.cached_until else 0,
        known.output,
        digest,
        inputs[0].digest,
    )


def remember(size: Size, spend: Spend, has_tools: bool) -> None:
    """Note what a request turned out to be."""
    cached = spend.cache_read + spend.cache_write
    if cached and not size.cache:  # This provider caches all that it reads, unasked.
        cached = spend.input
    until, output = monotonic() + _CACHE_SECONDS[size.cache], max(size.output, spend.output)
    known = Known(spend.input, has_tools, min(cached, spend.input), until, output, size.settings)
    if size.digest:
        _known.put(size.digest, known)
    if spend.id:
        own = next((step for step in reversed(spend.steps) if step.model is None), spend)
        _known.put(spend.id, known._replace(tokens=own.input + own.output))


def recall(response_id: str) -> Known:
    """A conversation that the provider holds."""
    return _known.get(response_id) or Known(estimate.UNSEEN)
