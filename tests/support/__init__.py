import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from budget_otel import BudgetExceeded, traced_budget

ROOT = Path(__file__).parents[2]


def tool(name="search", *budgets, **options):
    """A wrapped tool that keeps its calls in `.calls`."""
    calls = []

    @traced_budget(*budgets, name=name, **options)
    def function(*args, **kwargs):
        calls.append((args, kwargs))
        return "ok"

    function.calls = calls
    return function


def attempt(function, *args, **kwargs):
    """The result, or the refusal."""
    try:
        return function(*args, **kwargs)
    except BudgetExceeded as refusal:
        return refusal


def admitted(function, times):
    return sum(not isinstance(attempt(function), BudgetExceeded) for _ in range(times))


def python(*args, cwd=ROOT, timeout=120, **env):
    """Run Python in a fresh process, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **env},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(code, **env):
    return python("-c", textwrap.dedent(code), **env).strip()


def holds(run):
    """The holds that are left on a run's accounts."""
    state = run._state
    state.store.read(state.accounts)
    return [n for account in state.accounts if not account.shadow for n in account.tally.held.values() if n]


def eventually(condition, seconds=20):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "the condition never became true"
        time.sleep(0.005)
    return result
