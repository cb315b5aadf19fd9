from tests.support import ROOT, python


def test_the_quick_start_shows_a_refusal_its_trace_and_the_counters(tmp_path):
    printed = python(ROOT / "examples/quickstart.py", cwd=tmp_path)
    assert 'Refused: the "question" budget allows 3 tool calls' in printed
    assert "(cut short)" in printed
    assert "execute_tool find_order  refused  [budget.refused]" in printed
    assert 'budget_refusals_total{budget="question",limit="tool_calls",mode="enforce"} 1.0' in printed
