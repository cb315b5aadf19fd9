import socket
from urllib.request import urlopen

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import REGISTRY

from budget_otel import Budget, setup
from budget_otel.testing import capture
from tests.support import script, tool
from tests.support.collector import collector

ONE_RUN = """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from budget_otel import Budget, setup
    from tests.support import tool
    {prepare}
    setup()
    setup()
    with Budget("q").run():
        tool()()
"""


def test_metrics_are_served_on_loopback_until_shutdown(seen):
    handle = setup(metrics_port=0)
    url = handle.metrics_url
    with Budget("q").run():
        tool()()
    assert url.startswith("http://127.0.0.1:")
    assert setup(metrics_port=0).metrics_url == url
    with urlopen(url) as reply:
        assert (
            b'budget_calls_total{budget="q",kind="tool",name="search",outcome="charged"} 1.0' in reply.read()
        )
    handle.shutdown()
    handle.shutdown()
    with pytest.raises(OSError, match="refused"):
        urlopen(url)


def test_a_port_that_is_taken_is_named(seen):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(OSError, match="Cannot serve /metrics"),
    ):
        setup(metrics_port=taken.getsockname()[1])


@pytest.mark.parametrize(
    "option",
    [
        {"metrics_port": "9464"},
        {"metrics_port": True},
        {"require_run": "no"},
        {"exporter": "otlp"},
        {"registry": "x"},
        {"tracer_provider": "x"},
    ],
)
def test_a_bad_option_is_named(seen, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        setup(**option)


def test_a_second_call_keeps_the_options_and_exports_nothing_twice():
    exporter = InMemorySpanExporter()
    with capture(tracer_provider=TracerProvider(), exporter=exporter, require_run=True):
        setup(exporter=exporter)
        with Budget("q").run():
            pass
        with pytest.raises(RuntimeError, match="outside any run"):
            tool()()
    assert [span.name for span in exporter.get_finished_spans()] == ["budget.run q"]


def test_the_standard_variables_turn_on_otlp():
    with collector() as (endpoint, spans):
        script(ONE_RUN.format(prepare=""), OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
    assert [span.name for span in spans] == ["execute_tool search", "budget.run q"]


@pytest.mark.parametrize(
    ("prepare", "env"),
    [("trace.set_tracer_provider(TracerProvider())", {}), ("", {"OTEL_TRACES_EXPORTER": "none"})],
)
def test_otlp_is_left_to_an_application_that_has_a_provider_or_turned_it_off(prepare, env):
    with collector() as (endpoint, spans):
        script(ONE_RUN.format(prepare=prepare), OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, **env)
    assert spans == []


def test_capture_puts_everything_back():
    provider = trace.get_tracer_provider()
    labels = {"budget": "restored", "outcome": "completed"}
    with capture(require_run=True) as seen, Budget("restored").run():
        pass
    with Budget("restored").run():
        pass
    assert tool()() == "ok"
    assert trace.get_tracer_provider() is provider
    assert len(seen.spans()) == seen.metric("budget_runs_total") == 1
    assert REGISTRY.get_sample_value("budget_runs_total", labels) == 1


def test_a_later_call_can_move_the_server(seen):
    first = setup(metrics_port=0).metrics_url
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with urlopen(setup(metrics_port=port).metrics_url) as reply:
        assert f":{port}/" in reply.url
    with pytest.raises(OSError, match="refused"):
        urlopen(first)


@pytest.mark.parametrize(
    "env",
    [
        {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"},
        {"OTEL_TRACES_EXPORTER": "otlp,zipkin"},
        {"OTEL_PROPAGATORS": "b3,xray"},
        {"OTEL_SPAN_EVENT_COUNT_LIMIT": "many"},
        {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "100000"},
        {"OTEL_TRACES_SAMPLER": "jaeger_remote"},
    ],
    ids=lambda env: next(iter(env)),
)
def test_a_standard_variable_that_is_not_supported_stops_nothing(env):
    with collector() as (endpoint, spans):
        script(ONE_RUN.format(prepare=""), OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, **env)
    assert [span.name for span in spans] == ["execute_tool search", "budget.run q"]
