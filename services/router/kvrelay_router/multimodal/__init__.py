"""Gets the files that a request names, within limits, and has them made into tensors."""
