"""Programs: Python functions that build a prompt and have the model fill parts of it in."""
