"""How each family of models preprocesses media. `media/support.py` lists them."""
