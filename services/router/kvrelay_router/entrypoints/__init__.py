"""The protocols that callers speak. Each turns its own shapes into the one request type."""
