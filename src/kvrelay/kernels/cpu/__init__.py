"""The `cpu` back end: threaded SIMD C, compiled for the host on first use."""
