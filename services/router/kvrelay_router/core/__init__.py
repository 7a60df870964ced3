"""The types that the serving half and the dispatching half of the router share."""
