import os
import shutil

import pytest
from hypothesis import settings

from budget_otel.testing import capture
from examples.scripted_model import ScriptedModel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# No test may be steered by, or export to, what the developer's shell is set up for.
for name in [
    name for name in os.environ if name.startswith(("OTEL_", "BUDGET_OTEL_", "ANTHROPIC_", "OPENAI_"))
]:
    del os.environ[name]


@pytest.fixture
def seen():
    with capture() as captured:
        yield captured


@pytest.fixture(scope="session")
def program():
    """Finds a program. Without it a test is skipped, but in CI it fails."""

    def find(name):
        if path := shutil.which(name):
            return path
        return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return find


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server
