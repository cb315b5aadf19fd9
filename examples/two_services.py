"""One limit across two processes. It uses SQLite, or the Redis URL that you pass."""

import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen

from opentelemetry import context, propagate

from budget_otel import Budget, BudgetExceeded, setup, traced_budget


@traced_budget(usd="0.01")
def find_order(order_id: str) -> str:
    return f"order {order_id} has shipped"


class Orders(BaseHTTPRequestHandler):
    """The second service. It defines no budget."""

    def do_GET(self):
        # OpenTelemetry's instrumentation of a web framework does this for you.
        context.attach(propagate.extract({name.lower(): value for name, value in self.headers.items()}))
        results = []
        for order_id in self.path.strip("/").split(","):
            try:
                results.append(find_order(order_id))
            except BudgetExceeded as refusal:
                results.append(str(refusal))
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(results).encode())


def serve(store, ports):
    setup(store=store, join_baggage=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Orders)
    ports.put(server.server_port)
    server.serve_forever()


def call(url):
    headers = {}
    propagate.inject(headers)  # An instrumented HTTP client does this for you.
    with urlopen(Request(url, headers=headers)) as reply:
        return json.load(reply)


def main(store):
    spawn = multiprocessing.get_context("spawn")
    ports = spawn.Queue()
    spawn.Process(target=serve, args=(store, ports), daemon=True).start()
    url = f"http://127.0.0.1:{ports.get(timeout=60)}"

    telemetry = setup(store=store)
    daily, question = Budget("tenant", usd=5, window="day"), Budget("question", tool_calls=6)
    with daily.run(key="acme"), question.run() as run, ThreadPoolExecutor() as pool:
        for results in pool.map(call, [f"{url}/1,2,3", f"{url}/4,5,6", f"{url}/7,8,9"]):
            print(*results, sep="\n")

    print(f"\n{run}\n\nacme has ${daily.balance('acme').remaining.usd} left today")
    telemetry.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if len(sys.argv) > 1 else f"sqlite:///{folder}/budgets.db")
