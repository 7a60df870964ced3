"""A service as an operating-system process: its resources, signals, heartbeat and children."""
