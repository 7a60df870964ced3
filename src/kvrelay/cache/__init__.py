"""KV pages as integers: their names, their owners and their eviction."""
