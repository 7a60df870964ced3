"""Tracing and logs. Only `otlp` needs OpenTelemetry, and nothing here needs prometheus-client."""
