"""Readers that bring predictions from any framework into one shape."""
