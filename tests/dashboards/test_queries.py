"""Every query, against a real Prometheus and an OTLP receiver that the traffic example fed."""

import json
import math
import os
import re
import subprocess
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from tests.dashboards.board import PANELS, PROMQL, TRACEQL, VARIABLES, interpolate, load
from tests.dashboards.prometheus import prometheus, traffic
from tests.support.collector import collector

HERE = Path(__file__).parent
HEADLINES = ["Runs", "Cut short", "Refusals", "Spend", "Cost per run"]
NO_ZERO = ("Which tools are slow?", "How much $limit does a run use?", "What should the limits be?")


class Period(NamedTuple):
    """From one scrape to another, so that increase() has nothing to extrapolate."""

    start: float
    end: float


@pytest.fixture(scope="module")
def stack(program, tmp_path_factory):
    """Idle, 20 runs in which the series are born, then 60 more, then idle again. Traces are sampled at 1%."""
    sampling = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}
    folder, binary = tmp_path_factory.mktemp("prometheus"), program("prometheus")
    with collector() as (endpoint, spans), ExitStack() as later:
        with traffic(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, **sampling) as (target, play):
            server = later.enter_context(prometheus(binary, folder, target))
            began, started = server.next_scrape(), server.next_scrape()
            first, warmed = play(20), server.next_scrape()
            totals, ended = play(60), server.next_scrape()
            rested = server.next_scrape()
        yield SimpleNamespace(
            server=server,
            target=target,
            spans=spans,
            fresh=Period(began, started),
            whole=Period(started, ended),
            warm=Period(warmed, ended),
            idle=Period(ended, rested),
            totals=totals,
            first_totals=first,
            warm_totals={name: totals[name] - first[name] for name in totals},
        )


def expression(name, period, **chosen):
    window = f"{round((period.end - period.start) * 1000) + 2}ms"
    return interpolate(PROMQL[name]["expr"], __range=window, __rate_interval=window, **chosen)


def ask(stack, name, period, **chosen):
    """A target's values at the end of a period, by label values in the order of the labels' names."""
    found = stack.server.get("query", query=expression(name, period, **chosen), time=period.end + 0.001)
    return {
        tuple(value for _, value in sorted(each["metric"].items())): float(each["value"][1])
        for each in found["result"]
    }


def headlines(stack, period, **chosen):
    return {title: ask(stack, f"{title} A", period, **chosen)[()] for title in HEADLINES}


def values(stack, variable, **chosen):
    query = interpolate(VARIABLES[variable]["query"], **chosen)
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
    return set(stack.server.get(f"label/{label}/values", **{"match[]": selector}))


def attributes(item):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in item.attributes}


def refusals(stack):
    return [(span, event) for span in stack.spans for event in span.events if event.name == "budget.refused"]


@pytest.mark.parametrize("name", PROMQL)
def test_every_query_returns_the_traffic(stack, name):
    found = ask(stack, name, stack.warm)
    assert found and all(math.isfinite(value) for value in found.values())
    never_happens = name in ("What escapes the limits? B", "What escapes the limits? C")
    assert any(found.values()) != never_happens


@pytest.mark.parametrize("name", [name for name, target in PROMQL.items() if target["range"]])
def test_every_graph_runs_as_a_range_query(stack, name):
    start, end = stack.whole
    found = stack.server.get(
        "query_range", query=expression(name, stack.warm), start=start, end=end, step=0.25
    )
    assert found["result"]
    labels = set(re.findall(r"\{\{(\w+)\}\}", PROMQL[name]["legendFormat"]))
    assert any(labels <= set(each["metric"]) for each in found["result"])


@pytest.mark.parametrize("name", [name for name in PROMQL if not name.startswith(NO_ZERO)])
def test_a_quiet_service_shows_zero_and_not_no_data(stack, name):
    for found in (
        ask(stack, name, stack.fresh),
        ask(stack, name, stack.idle),
        ask(stack, name, stack.warm, job="absent"),
    ):
        assert set(found.values()) == {0}


@pytest.mark.parametrize("name", [name for name in PROMQL if name.startswith(NO_ZERO)])
def test_a_quantile_of_nothing_is_left_out(stack, name):
    is_limit = "budget_limit" in PROMQL[name]["expr"]
    assert bool(ask(stack, name, stack.idle)) == is_limit


def test_every_variable_offers_what_the_traffic_used(stack):
    assert {name: values(stack, name) for name, each in VARIABLES.items() if each["type"] == "query"} == {
        "job": {"shop"},
        "instance": {stack.target},
        "budget": {"support", "research", "unscoped"},
        "tool": {"find_order", "track_parcel", "search_web"},
    }
    assert values(stack, "tool", budget="research") == {"search_web"}


def test_every_limit_that_is_measured_can_be_chosen(stack):
    offered = VARIABLES["limit"]["query"].split(",")
    assert set(offered) == set(
        stack.server.get("label/limit/values", **{"match[]": "budget_run_usage_count"})
    )
    for limit in offered:
        assert ask(stack, "How much $limit does a run use? A", stack.warm, limit=limit)["support", limit] > 0


def test_the_headlines_equal_the_traffic(stack):
    did = stack.warm_totals
    assert headlines(stack, stack.warm) == pytest.approx(
        {
            "Runs": did["runs"],
            "Cut short": did["cut_short"] / did["runs"],
            "Refusals": did["refusals"],
            "Spend": did["usd"],
            "Cost per run": did["usd"] / did["runs"],
        },
        rel=0.005,
    )


def test_from_a_cold_start_counts_are_whole_and_spend_misses_at_most_its_first_increments(stack):
    shown, did = headlines(stack, stack.whole), stack.totals
    assert shown["Runs"] == pytest.approx(did["runs"], rel=0.005)
    assert shown["Refusals"] == pytest.approx(did["refusals"], rel=0.005)
    assert did["usd"] - stack.first_totals["usd"] <= shown["Spend"] <= did["usd"] * 1.005


def test_the_variables_narrow_the_panels(stack):
    shadow = headlines(stack, stack.warm, budget="research")
    assert (round(shadow["Runs"]), shadow["Cut short"], shadow["Refusals"]) == (15, 0, 0)
    assert set(ask(stack, "Which tools are refused? A", stack.warm, tool="find_order")) == {("find_order",)}


def test_the_graphs_name_the_limits_tools_and_models_at_fault(stack):
    def moving(title):
        return {labels for labels, value in ask(stack, f"{title} A", stack.warm).items() if value}

    assert moving("Which limits refuse?") == {("support", "repeats"), ("support", "tool_calls")}
    assert moving("Which tools are refused?") == {("track_parcel",), ("find_order",)}
    assert {budget for budget, _ in moving("What would shadow budgets refuse?")} == {"research"}
    assert moving("What costs the most?") == {("claude-haiku-4-5",), ("claude-sonnet-4-5",), ("search_web",)}


def test_the_table_sets_use_beside_the_limit_and_suggests_one(stack):
    title = "What should the limits be?"
    names = PANELS[title]["transformations"][-1]["options"]["renameByName"]
    table = {name: ask(stack, f"{title} {column[-1]}", stack.warm) for column, name in names.items()}
    calls = {name: column["support", "tool_calls"] for name, column in table.items()}
    assert calls == {"median": 2, "p95": 6, "p99": 6, "allowed": 6, "suggested": 8}
    assert table["suggested"]["research", "tool_calls"] > table["allowed"]["research", "tool_calls"]
    assert table["suggested"]["support", "usd"] == pytest.approx(1.25 * table["p99"]["support", "usd"])
    assert table["suggested"]["support", "usd"] < 1


@pytest.mark.parametrize("name", ["Which limits refuse? A", "What would shadow budgets refuse? A"])
def test_exemplars_lead_to_exported_refusals_and_their_runs(stack, name):
    assert PROMQL[name]["exemplar"]
    (link,) = load("provisioning/datasources.yaml")["datasources"][0]["jsonData"][
        "exemplarTraceIdDestinations"
    ]
    start, end = stack.whole
    found = stack.server.get("query_exemplars", query=expression(name, stack.whole), start=start, end=end + 1)
    ids = {(e["labels"][link["name"]], e["labels"]["span_id"]) for each in found for e in each["exemplars"]}
    assert ids and ids <= {(span.trace_id.hex(), span.span_id.hex()) for span, _ in refusals(stack)}
    runs = {span.trace_id.hex() for span in stack.spans if span.name.startswith("budget.run ")}
    assert {trace for trace, _ in ids} <= runs


def test_every_refusal_is_exported_with_all_that_the_traceql_names(stack):
    assert re.findall(r'event:name = "(.+?)"', TRACEQL) == ["budget.refused"]
    on_event, on_span = (set(re.findall(rf"\b{scope}\.([\w.]+)", TRACEQL)) for scope in ("event", "span"))
    assert on_event >= {f"budget.refusal.{key}" for key in ("budget", "limit", "used", "allowed")}
    shadow = Counter(attributes(event)["budget.refusal.shadow"] for _, event in refusals(stack))
    assert shadow == {False: stack.totals["refusals"], True: stack.totals["shadow_refusals"]}
    for span, event in refusals(stack):
        assert on_event <= set(attributes(event))
        assert on_span <= set(attributes(span)) or not span.name.startswith("execute_tool")
        assert len(span.events) == 1  # Tempo keeps one value for each key across a span's events.


@pytest.fixture(scope="module")
def syntax_errors(program):
    node = program("node")
    if not (HERE / "node_modules/@grafana/lezer-traceql").is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("The TraceQL grammar is not installed: npm install --prefix tests/dashboards")
    return lambda query: json.loads(subprocess.check_output([node, HERE / "traceql.mjs", query], timeout=60))


@pytest.mark.parametrize("chosen", [{}, {"budget": "(support|help desk)", "tool": r"shop\.find_order"}])
def test_the_traceql_parses_with_the_grammar_that_grafana_uses(syntax_errors, chosen):
    query = interpolate(TRACEQL, **chosen)
    assert syntax_errors(query) == []
    assert syntax_errors(query.replace("&&", "and")) != []
