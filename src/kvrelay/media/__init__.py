"""Images and video: from files to tensors, and their place in a prompt."""
