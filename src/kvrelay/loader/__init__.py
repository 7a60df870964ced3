"""From checkpoint files to the tensors that layers hold."""
