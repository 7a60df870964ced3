"""Flags, the hub, a checkpoint's JSON files, and model specs. Nothing here imports torch."""
