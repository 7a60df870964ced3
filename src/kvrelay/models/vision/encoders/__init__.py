"""Vision encoders, which turn pixels into rows of the decoder's input."""
