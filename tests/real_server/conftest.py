import os

import pytest

from tests.real_server.llama import LlamaServer
from tests.real_server.smol import MODEL_FILE
from tests.support import eventually


@pytest.fixture(scope="module")
def running_llama(program, tmp_path_factory):
    path = program("llama-server")
    if not MODEL_FILE.exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{MODEL_FILE} is missing: tests/real_server/smol.py makes it")
    server = LlamaServer(path, MODEL_FILE, tmp_path_factory.mktemp("llama") / "server.log")
    try:
        eventually(server.ready, seconds=120)
        yield server
    finally:
        server.stop()


@pytest.fixture
def llama(running_llama):
    running_llama.start_counting()
    return running_llama
