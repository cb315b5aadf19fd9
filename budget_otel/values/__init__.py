"""Limits, usage, refusals, windows and names: plain values, with no I/O and no telemetry."""
