"""Gradient-boosted trees, as members and as the baseline."""
