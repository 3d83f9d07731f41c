"""Figures for parts of the examples, and the search for parts that fare worse."""
