import ast

from tests.support import ROOT

#: Each may import from its own line and those above it.
LAYERS = [
    "extras names usage window policy refusal repeats tool waiting",
    "telemetry",
    "stores",
    "settings report run joining context processes threads",
    "gate refusing",
    "activity wrapping opening scope call",
    "models",
    "budget decorator tool_spans processor wiring testing __init__",
    "hosting",
    "integrations",
]
LEVEL = {name: level for level, line in enumerate(LAYERS) for name in line.split()}


def imports():
    for path in (ROOT / "budget_otel").rglob("*.py"):
        module = path.relative_to(ROOT / "budget_otel").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{alias.name}".split(".")) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((module, alias.name.split(".")) for alias in node.names)


def test_imports_point_one_way():
    ours = {(module, target[1]) for module, target in imports() if target[0] == "budget_otel"}
    assert len(ours) > 50
    assert [(module, target) for module, target in ours if LEVEL[target] > LEVEL[module]] == []


def test_values_know_nothing_of_telemetry():
    users = {module for module, target in imports() if target[0] in ("opentelemetry", "prometheus_client")}
    assert "call" in users
    assert not users & set(LAYERS[0].split())
