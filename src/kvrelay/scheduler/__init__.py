"""Turns waiting and running sequences into steps."""
