"""A regular package, so that no `tests` that a wheel has installed can shadow it."""
