"""How the members on one device run: looped or stacked, with their optimiser."""
