"""Writes budgets.json. Run it after every change here: python dashboards/generate.py"""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, tempo, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    Threshold,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

PROMETHEUS = DataSourceRef("prometheus", "${prometheus_datasource}")
TEMPO = DataSourceRef("tempo", "${tempo_datasource}")
GRAFANA_11_SCHEMA = 39

SERVICE = 'job=~"$job", instance=~"$instance"'
BUDGET = f'{SERVICE}, budget=~"$budget"'
TOOL = f'{BUDGET}, name=~"$tool"'
LIMITS = ("tool_calls", "model_calls", "tokens", "input_tokens", "output_tokens", "usd", "seconds")
QUANTILES = {"median": 0.5, "p95": 0.95, "p99": 0.99}
HEADROOM = 1.25

# A model's span has no tool name, so it is matched by its own name, which "All" accepts.
REFUSED_SPANS = (
    '{ event:name = "budget.refused" && event.budget.refusal.budget =~ `^${budget:regex}$`'
    " && (span.gen_ai.tool.name =~ `^${tool:regex}$` || span:name =~ `^${tool:regex}$`) }"
    " | select(span:name, event.budget.refusal.limit, event.budget.refusal.used,"
    " event.budget.refusal.allowed, event.budget.refusal.shadow)"
)


def total(metric, labels):
    return f"sum(increase(budget_{metric}_total{{{labels}}}[$__range]))"


def rate(metric, labels, by, seconds=60):
    summed = f"sum by ({', '.join(by)}) (rate(budget_{metric}_total{{{labels}}}[$__rate_interval]))"
    return f'{seconds} * {summed} or on () label_replace(vector(0), "{by[0]}", "none", "", "")'


def usage(quantile, over, labels=BUDGET, times=1, metric="usage"):
    """A quantile of what one run uses. `>= 0` drops the NaN of a period with no runs."""

    def of(limits):
        # Each limit has buckets of its own, so `limit` must outlive the sum.
        buckets = over.format(f"budget_run_{metric}_bucket{{{labels}, limit{limits}}}")
        scale = f"{times} * " if times != 1 else ""
        return f"{scale}histogram_quantile({quantile}, sum by (budget, limit, le) ({buckets})) >= 0"

    # Prometheus interpolates within a bucket, and would call the median of 3, 3 and 3 calls 2.5.
    fractional = '"usd|seconds"'
    return f"ceil({of('!~' + fractional)}) or {of('=~' + fractional)}"


def query(expr, legend):
    return prometheus.Dataquery().expr(expr).legend_format(legend).range()


def panel(kind, title, description, unit, queries, width, height=8, source=PROMETHEUS):
    built = kind.Panel().title(title).description(description).unit(unit).span(width).height(height)
    for letter, each in zip("ABCDE", queries, strict=False):
        built.with_target(each.ref_id(letter).datasource(source))
    return built.datasource(source)


def headline(title, description, unit, expr, width=5, warn_at=None):
    target = prometheus.Dataquery().expr(f"{expr} or vector(0)").instant()
    steps = [Threshold(None, "text"), *([Threshold(warn_at, "orange")] if warn_at else [])]
    return (
        panel(stat, title, description, unit, [target], width, height=4)
        .graph_mode("none")
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode("absolute").steps(steps))
    )


def graph(title, description, unit, *queries):
    return (
        panel(timeseries, title, description, unit, queries, width=12)
        .min(0)
        .color_scheme(dashboard.FieldColor().mode("palette-classic"))
        .legend(common.VizLegendOptions().show_legend(True).display_mode("list").placement("bottom"))
        .tooltip(common.VizTooltipOptions().mode("multi").sort("desc"))
    )


def rates(metric, labels, *by, seconds=60):
    return query(rate(metric, labels, by, seconds), " ".join(f"{{{{{label}}}}}" for label in by))


def visible(shown):
    """Grafana 12 renamed this option, so it is set under both names."""
    return [DynamicConfigValue(name, not shown) for name in ("custom.hidden", "custom.hideFrom.viz")]


def cut_short():
    runs, spend = total("runs", BUDGET), total("cost_usd", BUDGET)
    cut = total("runs", f'{BUDGET}, outcome="cut_short"')
    refusals = total("refusals", f'{BUDGET}, mode="enforce"')
    yield headline("Runs", "Runs that closed. Nested runs count once each.", "short", runs, 4).decimals(0)
    about = "Share of runs in which a limit refused a call, forced the last answer or truncated a reply."
    yield headline("Cut short", about, "percentunit", f"{cut} / ({runs} > 0)", warn_at=0.05).decimals(1)
    yield headline("Refusals", "Calls refused. Shadow budgets are left out.", "short", refusals).decimals(0)
    yield headline("Spend", "Model spend plus fixed tool prices.", "currencyUSD", spend).decimals(2)
    yield headline("Cost per run", "Spend divided by runs.", "currencyUSD", f"{spend} / ({runs} > 0)")


def refused():
    yield graph(
        "Which limits refuse?",
        "Refusals a minute, by the budget that refused. Each dot links to a refused run's trace.",
        "cpm",
        rates("refusals", f'{BUDGET}, mode="enforce"', "budget", "limit").exemplar(True),
    )
    yield graph(
        "Which tools are refused?",
        "Refused tool and model calls a minute, under the budget of the innermost run.",
        "cpm",
        rates("calls", f'{TOOL}, outcome="refused"', "name"),
    )
    search = tempo.Dataquery().query_type("traceql").query(REFUSED_SPANS).table_type("spans")
    about = "Refused calls from up to 50 traces, of every job and instance. A span id opens its trace."
    calls = panel(
        table, "Which calls were refused?", about, "none", [search.limit(50).spss(10)], 24, 9, TEMPO
    )
    for key in ("budget", "limit", "used", "allowed", "shadow"):
        calls.override_by_name(f"budget.refusal.{key}", [DynamicConfigValue("displayName", key.title())])
    # The link on the span id reads traceIdHidden, so columns are hidden and never dropped.
    for column in ("traceIdHidden", "event:name", "gen_ai.tool.name", "duration"):
        calls.override_by_name(column, visible(False))
    yield calls.override_by_name("name", visible(True)).filterable(True).no_value("No refusals")


def spent():
    calls = rates("calls", f'{TOOL}, kind="tool", outcome="charged"', "name")
    yield graph("Which tools are called?", "Admitted tool calls a minute.", "cpm", calls)
    tokens = rates("tokens", BUDGET, "model", "type")
    yield graph("Which models use the tokens?", "Tokens a minute. The types add up.", "cpm", tokens)
    dollars = rates("cost_usd", BUDGET, "name", seconds=3600)
    yield graph("What costs the most?", "Dollars an hour, by model or priced tool.", "currencyUSD", dollars)
    buckets = f'rate(budget_call_duration_seconds_bucket{{{TOOL}, kind="tool"}}[$__rate_interval])'
    p95 = query(f"histogram_quantile(0.95, sum by (name, le) ({buckets})) >= 0", "{{name}}")
    yield graph("Which tools are slow?", "95th percentile of a call's duration.", "s", p95).no_value(
        "No calls"
    )


def limits():
    chosen = f'{BUDGET}, limit="$limit"'
    yield (
        graph(
            "How much $limit does a run use?",
            "Use per run beside its limit, for the limit chosen at the top.",
            "short",
            *(
                query(usage(quantile, "rate({}[$__rate_interval])", chosen), f"{{{{budget}}}} {name}")
                for name, quantile in QUANTILES.items()
            ),
            query(f"max by (budget) (budget_limit{{{chosen}}})", "{{budget}} limit"),
        )
        .override_by_query("D", [DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]})])
        .no_value("No runs")
    )
    whole_range = "increase({}[$__range])"
    columns = {name: usage(quantile, whole_range) for name, quantile in QUANTILES.items()}
    columns["allowed"] = f'max by (budget, limit) (budget_limit{{{BUDGET}, limit!="repeats"}})'
    columns["suggested"] = f"({usage(0.99, whole_range, times=HEADROOM, metric='needed')}) > 0"
    names = {f"Value #{letter}": name for letter, name in zip("ABCDE", columns, strict=True)}
    about = (
        f"Use per run over the whole range. The suggestion is {HEADROOM} times p99 of what runs needed. An "
        "enforced limit hides the demand above it, so trust it where a budget is in shadow or seldom refuses."
    )
    queries = [prometheus.Dataquery().expr(expr).format("table").instant() for expr in columns.values()]
    yield (
        panel(table, "What should the limits be?", about, "short", queries, width=12)
        .with_transformation(DataTransformerConfig("merge", options={}))
        .with_transformation(
            DataTransformerConfig(
                "organize", options={"excludeByName": {"Time": True}, "renameByName": names}
            )
        )
        .min_width(80)
        .filterable(True)
    )
    yield graph(
        "What would shadow budgets refuse?",
        "Calls a minute that went ahead, but that enforcing would have refused. Each dot links to a trace.",
        "cpm",
        rates("refusals", f'{BUDGET}, mode="shadow"', "budget", "limit").exemplar(True),
    )
    escapes = {
        "outside any run": ("unscoped_calls", SERVICE),
        "usage unknown": ("unmetered_calls", BUDGET),
        "store errors": ("store_errors", SERVICE),
    }
    yield graph(
        "What escapes the limits?",
        "Calls a minute outside any run or with unknown usage, and failed store operations. Aim for 0.",
        "cpm",
        *(
            query(f"60 * sum(rate(budget_{metric}_total{{{labels}}}[$__rate_interval])) or vector(0)", legend)
            for legend, (metric, labels) in escapes.items()
        ),
    )


def variables():
    for source in ("prometheus", "tempo"):
        label = f"{source.title()} data source"
        yield dashboard.DatasourceVariable(f"{source}_datasource").label(label).type(source)
    for name, values in {
        "job": "budget_runs_total, job",
        "instance": 'budget_runs_total{job=~"$job"}, instance',
        "budget": f"budget_runs_total{{{SERVICE}}}, budget",
        "tool": f'budget_calls_total{{{BUDGET}, kind="tool"}}, name',
    }.items():
        yield (
            dashboard.QueryVariable(name)
            .label(name.title())
            .datasource(PROMETHEUS)
            .query(f"label_values({values})")
            .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(VariableSort.ALPHABETICAL_ASC)
            .multi(True)
            .include_all(True)
            .all_value(".+")
            .current(VariableOption(True, "All", "$__all"))
        )
    options = [VariableOption(name == LIMITS[0], name, name) for name in LIMITS]
    limit = dashboard.CustomVariable("limit").label("Limit").values(",".join(LIMITS))
    yield limit.options(options).current(options[0])


def render():
    board = (
        dashboard.Dashboard("Agent budgets")
        .uid("budget-otel")
        .description("What agents' budgets refuse, where they go, and whether the limits are right.")
        .tags(["budget-otel"])
        .time("now-1h", "now")
        .refresh("30s")
        .readonly()
        .variables(list(variables()))
    )
    for title, panels in {
        "Are users being cut short?": cut_short,
        "What is being refused?": refused,
        "Where does the budget go?": spent,
        "Are the limits right?": limits,
    }.items():
        board.with_row(dashboard.Row(title))
        for each in panels():
            board.with_panel(each)
    built = board.build()
    built.schema_version = GRAFANA_11_SCHEMA
    for number, each in enumerate(built.panels, 1):
        each.id_val = number
    return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("budgets.json").write_text(render())
