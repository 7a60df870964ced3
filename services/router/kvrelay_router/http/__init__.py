"""The HTTP front: OpenAI's and SGLang's routes, and those for operators."""
