"""Measurements that set kvrelay beside its peers and its targets. Run each with `python -m`."""
