"""llama.cpp's server on loopback, and its own count of the work that it did."""

import json
import socket
import subprocess
import time
import urllib.request
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

MODEL = "smol"
SLOTS = 4
CONTEXT = 2048


@dataclass
class Work:
    """The server counts neither the input that it read from its cache, nor a reply that was cancelled."""

    uncached_input: int
    output: int


class LlamaServer:
    def __init__(self, program, model_file, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        options = (
            f"--host 127.0.0.1 --port {port} --offline --metrics --alias {MODEL} --threads 1 "
            f"--parallel {SLOTS} --ctx-size {SLOTS * CONTEXT} --temp 0 "
            "--ignore-eos"  # The model never stops by itself, so only a cap ends a reply.
        )
        with log.open("wb") as output:
            command = [program, "--model", model_file, *options.split()]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def fetch(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with self.opener.open(request, timeout=60) as response:
            return response.read().decode()

    def ready(self):
        assert self.process.poll() is None, f"llama-server stopped:\n{self.log.read_text()}"
        try:
            return bool(self.fetch("/health"))
        except OSError:
            return False

    def count_tokens(self, request):
        """The input of a Messages request. The other two APIs make the same prompt of the same words."""
        body = {"model": MODEL, **request}
        return json.loads(self.fetch("/v1/messages/count_tokens", body))["input_tokens"]

    def metrics(self):
        families = text_string_to_metric_families(self.fetch("/metrics"))
        return {s.name.removeprefix("llamacpp:"): s.value for family in families for s in family.samples}

    def totals(self):
        # The server notices that the caller of an unstreamed request has left only after a second in which
        # it has answered nobody. Polling faster would keep that request alive.
        for pause in [0, 0.05, *[1.2] * 100]:
            time.sleep(pause)
            metrics = self.metrics()
            if not metrics["requests_processing"] and not metrics["requests_deferred"]:
                return Work(int(metrics["prompt_tokens_total"]), int(metrics["tokens_predicted_total"]))
        raise AssertionError("llama-server never became idle")

    def start_counting(self):
        self.before = self.totals()

    def work(self):
        """What was done since `start_counting`, once every request has ended."""
        now = self.totals()
        return Work(now.uncached_input - self.before.uncached_input, now.output - self.before.output)
