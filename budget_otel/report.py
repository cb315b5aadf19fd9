"""What an account says of itself: as a table, as span attributes, and as shares of its limits."""

from typing import Any, NamedTuple

from budget_otel.stores.account import Account
from budget_otel.usage import COUNTERS, TOKEN_COUNTERS, TOOL, limit_of, plain, shown

_TOOLS_ON_SPAN = 20  # A span has room for 128 attributes.
_ORDER = (*COUNTERS, "repeats", "seconds")
_ATTRIBUTES = {counter: (f"budget.{counter}.used", f"budget.{counter}.allowed") for counter in _ORDER}


class Reading(NamedTuple):
    """What was used and what is allowed, by counter."""

    used: dict[str, float]
    allowed: dict[str, float]

    @classmethod
    def of(cls, account: Account) -> "Reading":
        used: dict[str, float] = {**account.tally.used, "seconds": account.elapsed()}
        allowed: dict[str, float] = {**account.limits}
        if account.policy.seconds is not None:
            allowed["seconds"] = account.policy.seconds
        if account.repeats is not None:
            allowed["repeats"] = account.repeats
            used["repeats"] = max(account.tally.repeats.copy().values(), default=0)
        return cls(used, allowed)

    def shares(self) -> dict[str, float]:
        """The share of each limit that was used. For `per_tool`, the greatest."""
        shares: dict[str, float] = {}
        for counter, size in self.allowed.items():
            if size:
                limit = limit_of(counter)
                shares[limit] = max(shares.get(limit, 0), self.used.get(counter, 0) / size)
        return shares

    def attributes(self) -> dict[str, Any]:
        used, allowed = self
        counters = [counter for counter in _ORDER if counter in allowed or used.get(counter)]
        if tools := [counter for counter in allowed if counter not in _ATTRIBUTES]:
            counters += sorted(tools, key=lambda tool: -used.get(tool, 0))[:_TOOLS_ON_SPAN]
        attributes = {}
        for counter in counters:
            keys = _ATTRIBUTES.get(counter) or _tool_attributes(counter)
            attributes[keys[0]] = plain(counter, used.get(counter, 0))
            if counter in allowed:
                attributes[keys[1]] = plain(counter, allowed[counter])
        return attributes

    def table(self) -> str:
        rows = [("limit", "used", "allowed")]
        for counter in (
            *COUNTERS,
            *(each for each in self.allowed if each not in _ORDER),
            "repeats",
            "seconds",
        ):
            used = self.used.get(counter, 0)
            if counter in self.allowed or used:
                label = f"per_tool[{counter.removeprefix(TOOL)}]" if counter.startswith(TOOL) else counter
                allowed = shown(counter, self.allowed[counter]) if counter in self.allowed else "-"
                rows.append(
                    (
                        label,
                        f"{used:.2f}" if counter == "seconds" else str(shown(counter, used)),
                        str(allowed),
                    )
                )
        first, second, third = (max(len(row[column]) for row in rows) for column in range(3))
        return "\n".join(f"  {a:<{first}}  {b:>{second}}  {c:>{third}}" for a, b, c in rows)

    def is_blind(self) -> bool:
        """Whether tools ran under model limits, with no sign of the model that must have asked for them."""
        used, allowed = self
        if not used.get("tool_calls") or used.get("model_calls") or used.get("tokens"):
            return False
        unspent_dollars = "usd" in allowed and not used.get("usd")
        return unspent_dollars or any(name in allowed for name in ("model_calls", *TOKEN_COUNTERS))


def _tool_attributes(counter: str) -> tuple[str, str]:
    name = f"budget.per_tool.{counter.removeprefix(TOOL)}"
    return f"{name}.used", f"{name}.allowed"
