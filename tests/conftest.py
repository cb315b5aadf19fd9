import os
import shutil

import pytest
from hypothesis import settings

from budget_otel import setup
from budget_otel.testing import capture
from examples.scripted_model import ScriptedModel
from tests.support.redis_server import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# No test may be steered by, or export to, what the developer's shell is set up for.
for name in [
    name for name in os.environ if name.startswith(("OTEL_", "BUDGET_OTEL_", "ANTHROPIC_", "OPENAI_"))
]:
    del os.environ[name]

# Frameworks call home, or write to disk, unless told not to.
os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", OPENAI_AGENTS_DISABLE_TRACING="1")
os.environ.update(LANGSMITH_TRACING="false", RAILTRACKS_DISABLE_EVENTS="True")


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


@pytest.fixture
def redis_server(program, tmp_path):
    """Set REDIS_SERVER to run the tests on another server, such as valkey-server."""
    server = RedisServer(program(os.environ.get("REDIS_SERVER", "redis-server")), tmp_path)
    yield server
    server.stop()


def use_store(request, tmp_path):
    if request.param == "redis":
        url = request.getfixturevalue("redis_server").url
    else:
        url = {"memory": "memory://", "sqlite": f"sqlite:///{tmp_path}/budgets.db"}[request.param]
    request.getfixturevalue("seen")
    setup(store=url)
    return url


store = pytest.fixture(use_store, name="store", params=["memory", "sqlite", "redis"])
shared_store = pytest.fixture(use_store, name="shared_store", params=["sqlite", "redis"])
