"""An LLM inference cluster that splits prefill from decode."""
