"""Upper bounds on the loss on new data, and which of them may be claimed (see docs/bounds.md)."""
