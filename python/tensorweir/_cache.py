"""A cache of blocks within a byte budget."""
