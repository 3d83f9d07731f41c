"""Upper bounds on the loss on new data, as pure functions (see docs/bounds.md)."""
