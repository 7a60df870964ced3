"""The decode service: pulls KV pages and streams tokens."""
