"""Reads, splits and preprocesses data. Kept empty so that settings import without torch."""
