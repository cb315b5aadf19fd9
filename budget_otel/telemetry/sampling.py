"""Sampling must not lift a limit, so spans in a run are recorded even when they are not sampled."""

from collections.abc import Callable
from typing import Any

from opentelemetry.context import Context, get_current
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult

_DROP = Decision.DROP


def record_within(sampler: Sampler, in_a_run: Callable[[Context], object]) -> Callable[[], object]:
    """Turn the sampler's DROP into RECORD_ONLY within runs. Returns the function that undoes this.

    Tracers keep the sampler that they were made with, so the object itself is changed.
    """
    if "should_sample" in vars(sampler):
        return lambda: None
    decide = sampler.should_sample

    def should_sample(
        parent_context: Context | None,
        trace_id: int,
        name: str,
        kind: Any = None,
        attributes: Any = None,
        links: Any = None,
        **more: Any,
    ) -> SamplingResult:
        result = decide(parent_context, trace_id, name, kind, attributes, links, **more)
        if result.decision is _DROP and in_a_run(get_current() if parent_context is None else parent_context):
            return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state)
        return result

    vars(sampler)["should_sample"] = should_sample
    return lambda: vars(sampler).pop("should_sample", None)
