"""Pulling KV pages from a peer: leases and transports."""
