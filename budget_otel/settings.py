"""The choices that hold for the whole process. `setup` writes them."""

from dataclasses import dataclass

from budget_otel.stores import Store, memory


@dataclass
class Settings:
    store: Store | None = None
    require_run: bool = False
    charge_tool_spans: bool = False


active = Settings()


def store() -> Store:
    return active.store or memory.current()
