"""List prices and longest replies. Written out, so that the bill owes nothing to the code under test.

`*_mtok` is dollars for a million tokens and `*_kcount` for a thousand uses. A nested table replaces prices:
on a service tier, in fast mode, or (`long`) for a prompt of more than `long_after` tokens.
"""

import re
from functools import lru_cache


def per_million(input, output="0", read=None, write=None, write_1h=None, **more):
    prices = {
        "input_mtok": input,
        "output_mtok": output,
        "cache_read_mtok": read,
        "cache_write_mtok": write,
        "cache_write_1h_mtok": write_1h,
    }
    return {name: price for name, price in prices.items() if price is not None} | more


CLAUDE_TOOLS = {"web_searches_kcount": "10"}
OPENAI_TOOLS = {"web_searches_kcount": "10", "storage_searches_kcount": "2.5"}
OPUS = per_million("5", "25", "0.5", "6.25", "10", fast=per_million("10", "50", "1", "12.5", "20"))
BEDROCK_HAIKU = "anthropic.claude-haiku-4-5-20251001-v1:0"
REGIONAL_HAIKU = per_million("1.1", "5.5", "0.11", "1.375", "2.2")

PRICES = {
    "scripted": per_million("1", "10", "0.1", "2"),
    "claude-haiku-4-5": per_million("1", "5", "0.1", "1.25", "2", **CLAUDE_TOOLS),
    "claude-sonnet-4-5": per_million(
        *("3", "15", "0.3", "3.75", "6"),
        long_after=200_000,
        long=per_million("6", "22.5", "0.6", "7.5", "12"),
        **CLAUDE_TOOLS,
    ),
    "claude-opus-4-8": OPUS | CLAUDE_TOOLS,
    "claude-opus-5": OPUS | CLAUDE_TOOLS,
    "gpt-4o": per_million("2.5", "10", "1.25", priority=per_million("4.25", "17", "2.125"), **OPENAI_TOOLS),
    "gpt-4o-mini": per_million(
        "0.15", "0.6", "0.075", priority=per_million("0.25", "1", "0.125"), **OPENAI_TOOLS
    ),
    "gpt-5": per_million(
        *("1.25", "10", "0.125"),
        priority=per_million("2.5", "20", "0.25"),
        flex=per_million("0.625", "5", "0.0625"),
        **OPENAI_TOOLS,
    ),
    "gpt-5-mini": per_million(
        *("0.25", "2", "0.025"),
        priority=per_million("0.45", "3.6", "0.045"),
        flex=per_million("0.125", "1", "0.0125"),
        **OPENAI_TOOLS,
    ),
    "gpt-5.4": per_million(
        *("2.5", "15", "0.25"),
        long_after=272_000,
        long=per_million("5", "22.5", "0.5"),
        priority=per_million("5", "30", "0.5", long={}),
        flex=per_million("1.25", "7.5", "0.13", long=per_million("2.5", "11.25", "0.25")),
        **OPENAI_TOOLS,
    ),
    "o3": per_million(
        *("2", "8", "0.5"),
        priority=per_million("3.5", "14", "0.875"),
        flex=per_million("1", "4", "0.25"),
        **OPENAI_TOOLS,
    ),
    "gpt-audio": per_million("2.5", "10", input_audio_mtok="32", output_audio_mtok="64"),
    "gpt-3.5-turbo-instruct": per_million("1.5", "2"),
    "text-embedding-3-small": per_million("0.02"),
    # Gemini 2.5 charges for each prompt that searched, however many queries it made.
    "gemini-2.5-flash": per_million("0.3", "2.5", "0.03", grounded_prompts_kcount="35"),
    "gemini-embedding-001": per_million("0.15"),
    "deepseek-chat": per_million("0.14", "0.28", "0.0028"),
    "grok-4-fast-reasoning": per_million("0.2", "0.5", "0.05"),
    "mistral-large-latest": per_million("2", "6"),
    f"global.{BEDROCK_HAIKU}": per_million("1", "5", "0.1", "1.25", "2"),
    f"us.{BEDROCK_HAIKU}": REGIONAL_HAIKU,
    f"eu.{BEDROCK_HAIKU}": REGIONAL_HAIKU,
    BEDROCK_HAIKU: REGIONAL_HAIKU,
    "meta.llama3-3-70b-instruct-v1:0": per_million("0.72", "0.72"),
    "us.meta.llama3-3-70b-instruct-v1:0": per_million("0.72", "0.72"),
    "amazon.titan-embed-text-v2:0": per_million("0.02"),
}

LONGEST_REPLIES = {
    r"claude-(haiku|sonnet)-4-5": 64_000,
    r"claude-opus-(4-8|5)": 128_000,
    r"^gpt-(4o|audio)": 16_384,
    r"^gpt-5": 128_000,
    r"^o3": 100_000,
    r"^gemini-2\.5": 65_536,
    r"^deepseek-chat": 8_192,
    r"meta\.llama": 8_192,
}


@lru_cache(1024)
def listed_name(model):
    """A model's name without a gateway's prefix or a snapshot's date."""
    return re.sub(r"[-@](\d{8}|\d{4}-\d\d-\d\d)$", "", model.rpartition("/")[2])


@lru_cache(1024)
def longest_reply(model):
    """None for a model that takes any cap."""
    name = listed_name(model)
    return next((size for pattern, size in LONGEST_REPLIES.items() if re.search(pattern, name)), None)
