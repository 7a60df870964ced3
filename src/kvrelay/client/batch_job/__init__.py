"""`kvrelay run-batch`: a file of OpenAI batch lines in, a file of their results out."""
