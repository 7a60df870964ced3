"""Speculative decoding: proposers draft tokens, and a step verifies them.

A draft token counts only if it is the token that was sampled at its position, so no proposer can
change an answer.
"""
