"""Decoders of no native family: transformers runs the model, and the back end its attention."""
