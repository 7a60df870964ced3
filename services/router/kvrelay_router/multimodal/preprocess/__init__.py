"""Decodes files and runs a model's processor, in child processes, which alone load torch."""
