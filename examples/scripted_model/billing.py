"""What a reply costs."""

from decimal import Decimal

from .models import PRICES, listed_name


def prices_of(model, overrides):
    name = listed_name(model)
    name = name if name in overrides or name in PRICES else "scripted"
    return overrides.get(model) or overrides.get(name) or PRICES[name]


def cost(reply, model, tier, overrides):
    """Dollars for the reply's tokens, its hosted tools' fees, and its steps, as (tokens, fees)."""
    prices = prices_of(model, overrides)
    tokens = token_cost(reply, prices, tier, reply.audio_input, reply.audio_output)
    for step in reply.steps:
        # Fast mode is a property of the request's own model.
        own_tier = tier if step.model in (None, model) else None
        tokens += token_cost(step, prices_of(step.model or model, overrides), own_tier)
    uses = {
        "web_searches_kcount": reply.web_searches,
        "grounded_prompts_kcount": min(reply.web_searches, 1),
        "storage_searches_kcount": reply.file_searches,
    }
    return tokens, total((count, prices.get(name, 0)) for name, count in uses.items()) / 1000


def token_cost(used, prices, tier, audio_input=0, audio_output=0):
    prices = prices | prices.get(tier, {})
    if "long" in prices and used.input_tokens > prices["long_after"]:
        prices |= prices["long"]
    input, output = prices.get("input_mtok", 0), prices.get("output_mtok", 0)
    write = prices.get("cache_write_mtok", input)
    lines = (
        (used.input_tokens - used.cache_read - used.cache_write - audio_input, input),
        (used.cache_read, prices.get("cache_read_mtok", input)),
        (used.cache_write - used.cache_write_1h, write),
        (used.cache_write_1h, prices.get("cache_write_1h_mtok", write)),
        (audio_input, prices.get("input_audio_mtok", input)),
        (used.output_tokens - audio_output, output),
        (audio_output, prices.get("output_audio_mtok", output)),
    )
    return total(lines) / 10**6


def total(lines):
    return sum((count * Decimal(str(price)) for count, price in lines if count), Decimal(0))
