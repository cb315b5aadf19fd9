"""Charges the tool spans that no wrapper claimed."""

from budget_otel import gate, refusing
from budget_otel.models.watch import Watch
from budget_otel.run import Run
from budget_otel.stores.account import refuses
from budget_otel.telemetry import spans
from budget_otel.tool import tool_named


def charge(watch: Watch) -> None:
    name, parent = watch.attributes.get("gen_ai.tool.name"), watch.parent
    if parent is not None and name is not None and parent.attributes.get("gen_ai.tool.name") == name:
        # Two layers traced one call. The inner speaks for both, since a wrapper may have claimed it.
        parent.afterwards = None
        if "budget.outcome" in parent.attributes:
            return
    if unclaimed := spans.tool_name(watch.attributes):
        watch.run._store.soon(
            lambda: _charge(watch.run, unclaimed, watch.attributes.get("gen_ai.tool.call.arguments"))
        )


def _charge(run: Run, name: str, arguments: object) -> None:
    """The tool has already run, so it is charged even if it does not fit."""
    tool = tool_named(name, (account.policy for account in run._accounts))
    repeat = tool.fingerprint((arguments,), {}) if run._counts_repeats and arguments is not None else None
    denials = gate.admit(run, run._accounts, tool.amounts, repeat)
    if denials and not refuses(denials):
        spans.refused(run._span, refusing.refuse(run, denials, tool.key, run._span))
    elif denials:
        gate.settle(run, run._accounts, tool.amounts)
    run._meter.charged(tool.key)
