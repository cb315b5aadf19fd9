"""A service for `gunicorn -k gevent --preload`: its store is made before gevent patches anything."""

from budget_otel import Budget, setup
from tests.support import admitted, tool

setup()
tenant, search = Budget("tenant", tool_calls=100, window="month"), tool()
tenant.balance("a")


def app(environ, start_response):
    with tenant.run(key="a"):
        ran = admitted(search, 3)
    start_response("200 OK", [])
    return [b"%d" % ran]
