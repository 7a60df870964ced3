"""The Python side under a GPU fleet's load. Simulated: no model runs."""
