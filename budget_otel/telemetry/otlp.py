"""The exporter that the standard `OTEL_*` variables ask for."""

import importlib
import logging
import os

from opentelemetry.sdk.trace.export import SpanExporter

from budget_otel.values.extras import needs_extra

_USUAL = "http/protobuf"
_MODULES = {_USUAL: "http", "grpc": "grpc"}
_log = logging.getLogger("budget_otel")


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{name}", ""
    )


def from_environment() -> SpanExporter | None:
    """As the specification asks, a value that is not supported is logged, and stops nothing."""
    chosen = [
        name.strip().lower() for name in os.environ.get("OTEL_TRACES_EXPORTER", "").split(",") if name.strip()
    ]
    if others := [name for name in chosen if name not in ("otlp", "none")]:
        _log.warning(
            "OTEL_TRACES_EXPORTER names %s, but setup exports only otlp. Use setup(exporter=...).", others
        )
    if not ("otlp" in chosen if chosen else _variable("ENDPOINT")):
        return None
    protocol = _variable("PROTOCOL").strip().lower() or _USUAL
    if protocol not in _MODULES:
        _log.warning("OTEL_EXPORTER_OTLP_PROTOCOL is %r, which is not supported. Using %s.", protocol, _USUAL)
    try:
        with needs_extra("otlp"):
            module = importlib.import_module(
                f"opentelemetry.exporter.otlp.proto.{_MODULES.get(protocol, 'http')}.trace_exporter"
            )
        exporter: SpanExporter = module.OTLPSpanExporter()
    except Exception as error:
        _log.warning("No spans will be exported, since the OTLP exporter could not be made: %s", error)
        return None
    return exporter
