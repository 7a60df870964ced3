"""Which workers a request should run on, and whether it should be shed."""
