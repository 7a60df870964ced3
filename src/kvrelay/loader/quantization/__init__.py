"""Quantized weights: a reader for each checkpoint format, and quantization at load."""
