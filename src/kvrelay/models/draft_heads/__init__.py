"""Draft heads for speculative decoding: one layer that continues from the target's states."""
