"""These packages call home, look for cloud credentials or write to the home folder unless told not to.

Some do it when they are imported, so the environment is set before any test module is.
"""

import atexit
import os
import sys
import tempfile

import pytest

for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GEMINI_", "GOOGLE_"))]:
    del os.environ[name]

home = tempfile.TemporaryDirectory()
atexit.register(home.cleanup)

os.environ.update(
    HOME=home.name,
    XDG_CONFIG_HOME=home.name,
    XDG_DATA_HOME=home.name,
    AGENT_FRAMEWORK_USER_AGENT_DISABLED="true",
    ANONYMIZED_TELEMETRY="False",
    AWS_EC2_METADATA_DISABLED="true",
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    GOOGLE_GENAI_USE_VERTEXAI="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LITELLM_LOCAL_AUTOROUTER_PRESETS="True",
    LITELLM_LOCAL_BLOG_POSTS="True",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_POLICY_TEMPLATES="True",
    NO_GCE_CHECK="true",
)

#: The hosts that the current test tried to reach. None outside a test of this folder.
strays = None


def stay_on_loopback(event, args):
    if strays is None:
        return
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host is not None and os.fsdecode(host) not in ("127.0.0.1", "::1", "localhost"):
        strays.append(host)
        raise OSError(f"a test may not reach {host!r}")


sys.addaudithook(stay_on_loopback)


@pytest.fixture(autouse=True)
def offline():
    """A new release may call home in a new way. The agents import their stacks late, so this covers that."""
    global strays
    strays = tried = []
    yield
    strays = None
    assert not tried, "a stack tried to leave loopback"
