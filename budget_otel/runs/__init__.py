"""A run: its state, opening it, carrying it along, and joining it from elsewhere."""
