"""The limiter that a careful engineer would write in an afternoon, with the same signals as ours."""

import contextlib
import contextvars
import functools
import threading
import time
import uuid

from prometheus_client import CollectorRegistry, Counter, Histogram

registry = CollectorRegistry()
calls = Counter("calls", "Calls.", ["budget", "kind", "name", "outcome"], registry=registry)
duration = Histogram("duration", "Duration.", ["budget", "kind", "name"], registry=registry)
current = contextvars.ContextVar("run")


class Run:
    def __init__(self, name, limit):
        self.name, self.limit, self.used = name, limit, 0
        self.id, self.lock = uuid.uuid4().hex, threading.Lock()


@contextlib.contextmanager
def run(tracer, name, limit):
    token = current.set(Run(name, limit))
    with tracer.start_as_current_span(name):
        yield
    current.reset(token)


def limited(tracer, function):
    name = function.__name__

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        state = current.get()
        with tracer.start_as_current_span(f"execute_tool {name}") as span:
            with state.lock:
                if state.used >= state.limit:
                    raise RuntimeError("over budget")
                state.used = used = state.used + 1
            span.set_attribute("gen_ai.tool.name", name)
            span.set_attribute("budget.name", state.name)
            span.set_attribute("budget.run.id", state.id)
            span.set_attribute("budget.outcome", "charged")
            span.set_attribute("budget.tool_calls.used", used)
            span.set_attribute("budget.tool_calls.remaining", state.limit - used)
            calls.labels(state.name, "tool", name, "charged").inc()
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                duration.labels(state.name, "tool", name).observe(time.perf_counter() - start)

    return wrapper
