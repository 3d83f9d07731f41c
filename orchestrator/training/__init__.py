"""The training loop, the same for one process and for many."""
