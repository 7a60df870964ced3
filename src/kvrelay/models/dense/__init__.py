"""Families of text models whose MLPs are dense."""
