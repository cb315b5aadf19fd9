"""Reads usage from the response bodies of Anthropic and OpenAI."""

from typing import Any

from budget_otel.models.spend import Spend, number, variant_of


def spend_in(body: Any) -> Spend | None:
    """The usage that a response reports, or `None` if it reports none."""
    usage = body.get("usage") if isinstance(body, dict) else None
    if not isinstance(usage, dict):
        return None
    if "prompt_tokens" in usage:
        spend = _openai(usage, "prompt_tokens", "completion_tokens")
        spend.truncated = any(choice.get("finish_reason") == "length" for choice in body.get("choices") or ())
    elif "input_tokens" not in usage:
        return None
    elif body.get("type") == "message":
        spend = _anthropic(usage)
        spend.truncated = body.get("stop_reason") == "max_tokens"
    else:
        spend = _openai(usage, "input_tokens", "output_tokens")
        spend.truncated = (body.get("incomplete_details") or {}).get("reason") == "max_output_tokens"
        if searches := sum(item.get("type") == "web_search_call" for item in body.get("output") or ()):
            spend.extras = {**spend.extras, "web_searches": searches}
    spend.id, spend.model = body.get("id"), body.get("model")
    spend.variant = variant_of(usage) or variant_of(body)
    return spend


def _anthropic(usage: dict[str, Any]) -> Spend:
    # The totals leave out compaction, which is billed too.
    parts = [usage, *(part for part in usage.get("iterations") or () if part.get("type") == "compaction")]

    def total(*path: str) -> int:
        return sum([number(part, *path) for part in parts])

    read, written = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    extras = {
        "cache_write_1h_tokens": total("cache_creation", "ephemeral_1h_input_tokens"),
        "web_searches": total("server_tool_use", "web_search_requests"),
    }
    return Spend(total("input_tokens") + read + written, total("output_tokens"), read, written, _some(extras))


def _openai(usage: dict[str, Any], inward: str, outward: str) -> Spend:
    details = usage.get(f"{inward}_details")
    extras = {
        "input_audio_tokens": number(details, "audio_tokens"),
        "output_audio_tokens": number(usage, f"{outward}_details", "audio_tokens"),
    }
    cached = number(details, "cached_tokens"), number(details, "cache_write_tokens")
    return Spend(number(usage, inward), number(usage, outward), *cached, _some(extras))


def _some(counts: dict[str, int]) -> dict[str, int]:
    return {name: n for name, n in counts.items() if n}
