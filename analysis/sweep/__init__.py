"""Picks a sweep's winner and evaluates it, from the trials' stored predictions."""
