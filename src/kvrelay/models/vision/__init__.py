"""Families of vision-language models. `encoders/` has the code that their specs describe."""
