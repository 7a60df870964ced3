"""How callers share one router's event loop, threads, memory and processes."""
