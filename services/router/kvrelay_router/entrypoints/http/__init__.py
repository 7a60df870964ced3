"""The HTTP server: OpenAI's and SGLang's routes, and those for operators."""
