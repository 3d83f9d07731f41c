"""Takes a table that is too large for memory into a store, chunk by chunk."""
