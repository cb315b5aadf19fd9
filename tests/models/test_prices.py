from decimal import Decimal

import pytest
from genai_prices import Usage, calc_price, extract_usage
from hypothesis import given
from hypothesis import strategies as st

from budget_otel import Budget, record_usage, setup
from budget_otel.models import prices
from budget_otel.models.spend import Model, Spend
from budget_otel.providers.dialect import Target
from budget_otel.providers.endpoints import dialect_of_reply
from budget_otel.providers.hosts import model_at
from budget_otel.values.usage import dollars
from tests.support import script

MODELS = ["claude-sonnet-4-5", "claude-haiku-4-5", "claude-3-haiku", "gpt-4o", "gpt-5.4", "gemini-2.5-pro"]
tokens = st.sampled_from([0, 200_000, 200_001, 272_000, 272_001]) | st.integers(0, 400_000)


@given(st.sampled_from(MODELS), tokens, tokens, tokens, tokens)
def test_cached_rates_agree_with_the_price_table(name, fresh, read, written, output):
    spend = Spend(fresh + read + written, output, read, written)
    usage = Usage(
        input_tokens=spend.input, output_tokens=output, cache_read_tokens=read, cache_write_tokens=written
    )
    assert (
        0 <= dollars(prices.cost(Model(name), spend)) - calc_price(usage, name).total_price < Decimal("1e-10")
    )


def test_long_cache_writes_searches_and_fast_mode_are_priced():
    usage = {
        "input_tokens": 100,
        "output_tokens": 10,
        "cache_creation_input_tokens": 50,
        "cache_creation": {"ephemeral_1h_input_tokens": 40, "ephemeral_5m_input_tokens": 10},
        "server_tool_use": {"web_search_requests": 2},
        "speed": "fast",
    }
    body = {"type": "message", "model": "claude-opus-5", "usage": usage}
    listed = extract_usage(body, provider_id="anthropic")
    expected = listed.calc_price(price_context={"speed": "fast"}).total_price
    dialect = dialect_of_reply(body)
    dialect.take_whole(body)
    assert dollars(prices.cost(Model("an alias", "anthropic"), dialect.spend())) == expected
    assert expected > listed.calc_price().total_price


def test_a_price_can_be_overridden(seen):
    setup(prices={"gpt-4o": {"input_mtok": 1, "output_mtok": "2"}})
    with Budget("q").run() as run:
        record_usage(model="gpt-4o", input_tokens=10**6, cache_read_tokens=5, output_tokens=10**6)
    assert run.used.usd == 3


@pytest.mark.parametrize(
    "bad",
    [
        [],
        {"m": 3},
        {"m": {"input_mtok": 1}},
        {"m": {"input_mtok": -1, "output_mtok": 1}},
        {"m": {"input": 1, "output": 1}},
    ],
)
def test_a_bad_price_is_an_error(seen, bad):
    with pytest.raises((TypeError, ValueError), match="prices"):
        setup(prices=bad)


def test_importing_loads_no_price_table_sdk_or_framework():
    loaded = script(
        "import sys, budget_otel; print(*{name.partition('.')[0] for name in sys.modules})"
    ).split()
    heavy = "genai_prices anthropic openai pydantic redis langchain pydantic_ai agents mcp railtracks"
    heavy += " httpx httpx2 aiohttp botocore"
    assert "budget_otel" in loaded
    assert not set(heavy.split()) & set(loaded)


@pytest.mark.parametrize(
    "name", ["us.anthropic.claude-sonnet-4-5-20250929-v1:0", "anthropic/claude-sonnet-4-5"]
)
def test_a_hosts_name_for_a_model_has_a_price(name):
    assert prices.cost(Model(name, "anthropic"), Spend(1000)) >= 3 * 10**7


@pytest.mark.parametrize(
    ("origin", "path", "name", "regional"),
    [
        (
            "https://aiplatform.googleapis.com",
            "/locations/us-east5/models/claude-haiku-4-5:rawPredict",
            "",
            True,
        ),
        (
            "https://aiplatform.googleapis.com",
            "/locations/global/models/claude-haiku-4-5:rawPredict",
            "",
            False,
        ),
        ("https://eu.api.openai.com", "/v1/responses", "gpt-5.4", True),
        ("https://eu.api.openai.com", "/v1/responses", "gpt-4o", False),
    ],
)
def test_newer_models_cost_a_tenth_more_in_one_region(origin, path, name, regional):
    model = model_at(Target(origin, path), name, "openai")
    usual = prices.cost(Model(model.name), Spend(1000, 100))
    assert prices.cost(model, Spend(1000, 100)) == (usual * 11 // 10 if regional else usual)
