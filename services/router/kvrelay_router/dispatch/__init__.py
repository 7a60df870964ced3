"""Runs tokenized requests on workers, and retries them when a worker is lost."""
