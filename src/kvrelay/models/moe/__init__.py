"""Families of text models with a mixture of experts."""
