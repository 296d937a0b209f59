"""Redis: the only code that knows a key name or the stored format."""
