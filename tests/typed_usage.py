"""Uses of the public API that mypy must accept, or must reject where a line says so."""

from collections.abc import Iterator
from decimal import Decimal
from typing import assert_type

from budget_otel import Budget, Run, traced_budget

budget = Budget("q", tool_calls=1, usd="0.25")


@traced_budget
def bare(order_id: str) -> int:
    return 1


@traced_budget(budget, usd=0.1)
async def priced(order_id: str) -> bytes:
    return b""


@budget.run()
def entry() -> Iterator[str]:
    yield ""


async def main() -> None:
    async with budget.run() as run:
        assert_type(run, Run)
        assert_type(bare("a"), int)
        assert_type(await priced("a"), bytes)
        assert_type(entry(), Iterator[str])
        assert_type(run.remaining.usd, Decimal | None)
        bare(1)  # type: ignore[arg-type]
