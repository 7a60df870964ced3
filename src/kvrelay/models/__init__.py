"""The native decoder, the specs that describe each family, and checkpoint loading."""
