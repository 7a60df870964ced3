"""The gRPC server and services that prefill and decode workers share."""
