"""Runs the scheduler's steps on the model.

A step goes from `step_loop` (event loop) through `executor` (threads and ranks) to `model_runner`
(forward pass and sampling). `assembly` builds them all from the flags.
"""
