"""From a request to its output, whichever entrypoint took it: text in, text out."""
