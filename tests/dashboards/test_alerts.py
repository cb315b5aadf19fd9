import re
import subprocess

import pytest

from budget_otel.telemetry.families import Families
from tests.dashboards.board import BOARD, FOLDER, VARIABLES, load
from tests.support import ROOT

RULES = {rule["alert"]: rule for group in load("alerts.yml")["groups"] for rule in group["rules"]}


@pytest.mark.parametrize("command", ["check rules --lint-fatal alerts.yml", "test rules alerts_test.yml"])
def test_promtool_passes_the_rules(program, command):
    done = subprocess.run(
        [program("promtool"), *command.split()], cwd=FOLDER, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", RULES)
def test_an_alert_is_tested_silent_firing_and_resolved(name):
    checks = [
        (int(check["eval_time"].removesuffix("m")), "F" if check["exp_alerts"] else "-")
        for test in load("alerts_test.yml")["tests"]
        for check in test["alert_rule_test"]
        if check["alertname"] == name
    ]
    assert re.fullmatch("-+F+-+", "".join(state for _, state in sorted(checks)))


@pytest.mark.parametrize("name", RULES)
def test_an_alert_explains_itself_and_links_to_its_runbook_and_the_dashboard(name):
    notes = RULES[name]["annotations"]
    assert notes["summary"] and notes["description"]
    page, anchor = notes["runbook_url"].split("#")
    assert anchor == name.lower()
    assert f"\n### {name}\n" in (ROOT / page).read_text()
    assert f"/d/{BOARD['uid']}?" in notes["dashboard_url"]
    assert set(re.findall(r"var-(\w+)=", notes["dashboard_url"])) <= set(VARIABLES)


@pytest.mark.parametrize("name", RULES)
def test_an_alert_reads_counters_that_the_library_serves(name):
    served = {f"{family.name}_total" for family in Families().describe() if family.type == "counter"}
    read = set(re.findall(r"budget_\w+", RULES[name]["expr"]))
    assert read and read <= served
