"""Blocks that keep a recurrent state in place of KV. Ranks divide their heads."""
