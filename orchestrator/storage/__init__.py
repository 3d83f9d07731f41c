"""Run folders, here or in an object store, and the table of predictions."""
