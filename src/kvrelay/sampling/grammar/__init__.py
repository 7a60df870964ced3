"""Constrained decoding. llguidance runs in processes of its own, one for each grammar and answer.

Threads would not do: most of its calls hold the GIL, none can be interrupted, and copies of a
matcher share one lexer, with its errors and its memory.

In the worker: `compiler`, `state` and `processes`. In the processes: `server`, `matcher` and
`vocabulary`. Between them: `messages`.
"""
