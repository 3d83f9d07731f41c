"""Decomposes, certifies and explains an ensemble from its stored predictions."""
