"""Plain types that every layer may use: sampling parameters, media layouts, addresses."""
