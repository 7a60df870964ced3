"""The gRPC host that the prefill and decode services share."""
