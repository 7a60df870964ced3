"""The prefill service: computes the KV of prompts and lends it out."""
