"""One decoder, and for each family a function from config.json to the spec that it runs."""
