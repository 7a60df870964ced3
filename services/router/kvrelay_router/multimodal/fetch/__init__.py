"""From the sources that a request names to the bytes of their files."""
