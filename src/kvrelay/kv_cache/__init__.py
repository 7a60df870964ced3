"""The paged KV cache as integers: page hashes, the prefix cache, and the host tier."""
