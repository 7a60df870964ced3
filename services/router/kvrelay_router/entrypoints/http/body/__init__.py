"""Reads request bodies. `reader` uses the other modules only for very large ones."""
