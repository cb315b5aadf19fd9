"""One small service, in Flask and in FastAPI."""

import os

import fastapi
import flask
from prometheus_client import REGISTRY, CollectorRegistry, exposition, multiprocess

from budget_otel import Budget, setup
from tests.support import admitted, tool

setup()
budget, search = Budget("web", tool_calls=2), tool(usd="0.25")
flask_app, fastapi_app = flask.Flask(__name__), fastapi.FastAPI()


def scrape(accept_header):
    registry = REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        multiprocess.MultiProcessCollector(registry := CollectorRegistry())
    encode, content_type = exposition.choose_encoder(accept_header)
    return encode(registry), content_type


@flask_app.get("/ask")
@fastapi_app.get("/ask")
@budget.run()
def ask():
    return {"ran": admitted(search, 3), "pid": os.getpid()}


@flask_app.get("/metrics")
def flask_metrics():
    body, content_type = scrape(flask.request.headers.get("Accept", ""))
    return flask.Response(body, content_type=content_type)


@fastapi_app.get("/metrics")
def fastapi_metrics(request: fastapi.Request):
    body, content_type = scrape(request.headers.get("Accept", ""))
    return fastapi.Response(body, media_type=content_type)
