"""The prefill service: computes the KV of prompts for decode workers to pull."""
