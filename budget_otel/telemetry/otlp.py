"""The exporter that the standard `OTEL_*` variables ask for."""

import importlib
import os

from opentelemetry.sdk.trace.export import SpanExporter

from budget_otel.values.extras import needs_extra

_MODULES = {"http/protobuf": "http", "grpc": "grpc"}


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{name}", ""
    )


def from_environment() -> SpanExporter | None:
    chosen = [name.strip() for name in os.environ.get("OTEL_TRACES_EXPORTER", "").split(",") if name.strip()]
    if not ("otlp" in chosen if chosen else _variable("ENDPOINT")):
        return None
    protocol = _variable("PROTOCOL") or "http/protobuf"
    if protocol not in _MODULES:
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, got {protocol!r}")
    with needs_extra("otlp"):
        module = importlib.import_module(
            f"opentelemetry.exporter.otlp.proto.{_MODULES[protocol]}.trace_exporter"
        )
    exporter: SpanExporter = module.OTLPSpanExporter()
    return exporter
