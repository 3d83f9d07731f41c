"""Everything that talks to Ray. Training in one process imports none of it."""
