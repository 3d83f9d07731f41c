"""How sure each prediction is, and whether that can be trusted."""
