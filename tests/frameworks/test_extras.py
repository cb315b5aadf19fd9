import pytest

from budget_otel import Budget
from budget_otel.integrations.mcp import BudgetMiddleware
from tests.support import script

PACKAGES = {"pydantic_ai": "pydantic_ai", "openai_agents": "agents"}


@pytest.mark.parametrize(
    "name", ["anthropic", "openai", "langchain", "pydantic_ai", "openai_agents", "mcp", "railtracks"]
)
def test_a_missing_extra_is_named(name):
    program = f"""
        import sys
        sys.modules["{PACKAGES.get(name, name)}"] = None
        try:
            import budget_otel.integrations.{name}
        except ImportError as error:
            print(error)
    """
    assert f"budget-otel[{name.replace('_', '-')}]" in script(program)


@pytest.mark.parametrize("bad", [Budget("q").run(), "q", Budget("tenant", window="day")])
def test_an_adapter_takes_only_budgets_that_it_can_open(bad):
    with pytest.raises((TypeError, ValueError), match=r"\.run\("):
        BudgetMiddleware(bad)
