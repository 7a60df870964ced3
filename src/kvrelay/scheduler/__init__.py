"""Continuous batching with chunked prefill, prefix caching and preemption.

Plain Python over integers: no torch, no clock and no I/O. Start at `scheduler.Scheduler`.
"""
