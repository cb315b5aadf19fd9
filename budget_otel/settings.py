"""The choices that hold for the whole process. `setup` writes them."""

from dataclasses import dataclass, field

from budget_otel.refusal import BudgetExceeded
from budget_otel.stores import Store, memory


@dataclass
class Settings:
    store: Store | None = None
    require_run: bool = False
    charge_tool_spans: bool = False
    #: The fields of `Rates`, by model.
    prices: dict[str, tuple[int, ...]] = field(default_factory=dict)


active = Settings()
#: What a refused tool raises. An integration may put its SDK's subclass here.
tool_error: type[BudgetExceeded] = BudgetExceeded


def store() -> Store:
    return active.store or memory.current()
