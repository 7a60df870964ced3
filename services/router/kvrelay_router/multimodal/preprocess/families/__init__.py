"""How each family of models preprocesses media. `multimodal/registry.py` lists them."""
